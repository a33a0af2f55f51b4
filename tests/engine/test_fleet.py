"""`/metrics` with several workers, engines and API servers."""

from pathlib import Path

import pytest

from tests.support import tiny_models
from tests.support.server import serve
from vllm_attn_plugin import settings

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SABOTAGE = "--worker-extension-cls=tests.support.wrong_rank.WrongRank"


def test_one_wrong_card_shows_whichever_server_is_asked(tmp_path, monkeypatch):
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "triton")
    tiny_models.bloom(tmp_path)
    with serve(tmp_path, "--tensor-parallel-size=2", "--api-server-count=2", SABOTAGE, path=[ROOT]) as server:
        for _ in range(8):  # each connection may reach another server
            assert server.series("vllm_attn_plugin_layers", "kernel") == {"triton": 2, "torch": 2}
            assert server.series("vllm_attn_plugin_fallback_layers", "reason")["self_check"] == 2
            assert server.series("vllm_attn_plugin_self_check_layers", "result")["failed"] == 2
        log = server.log.read_text()
    assert log.count("these routes serve the model") == 1
    assert "fallback: triton was wrong; on rank 1" in log


def test_each_data_parallel_engine_has_its_own_series(tmp_path):
    tiny_models.mistral(tmp_path)
    with serve(tmp_path, "--data-parallel-size=2", "--api-server-count=1") as server:
        assert server.series("vllm_attn_plugin_layers", "engine", "kernel") == {
            ("0", "torch"): 2,
            ("1", "torch"): 2,
        }

import json
import os
from typing import NamedTuple
from unittest.mock import patch

import pytest

from vllm_attn_plugin.cli.main import main


class CaseResult(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with patch.dict(os.environ):
            return CaseResult(main(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture
def verify_model(cli, monkeypatch, tmp_path):
    from vllm.distributed import cleanup_dist_env_and_memory

    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    # At another level, the next engine would configure logging again, and drop the handler of `caplog`.
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")
    small = ("--kv-cache-memory-bytes", 2**27, "--max-num-seqs", 4, "--report", tmp_path / "report.json")
    yield lambda model, *flags: cli("verify", "--json", "--model", model, *small, *flags)
    cleanup_dist_env_and_memory()


@pytest.fixture
def explain(cli, tmp_path):
    def run(checkpoint, *flags):
        (folder := tmp_path / "my model").mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(checkpoint))
        return cli("explain", folder, *flags)

    return run

"""An engine is judged by its API, never by its version string."""

import json

import pytest

from tests.support import checkpoints
from tests.support.engines import engine_config
from vllm_attn_plugin import settings
from vllm_attn_plugin.engine import compat
from vllm_attn_plugin.entry_points import register


@pytest.mark.parametrize("version", ["0.28.0+empty", "0.1.dev1+gabc1234", "0.0.0"])
def test_one_message_names_the_versions_the_gap_and_a_tested_combination(version, monkeypatch):
    import torch

    monkeypatch.setattr("vllm.__version__", version)
    register()

    monkeypatch.delattr("vllm.v1.attention.backend.AttentionBackend.supported_kv_cache_layouts")
    with pytest.raises(compat.UnsupportedEngineError) as refusal:
        register()
    torch_version = f"torch {torch.__version__.partition('+')[0]}"
    for part in (f"vllm {version}", torch_version, "supported_kv_cache_layouts", "Tested: vllm 0.35.0"):
        assert part in str(refusal.value)
    assert "0.23.0 with vllm-ascend" in str(refusal.value) and "\n" not in str(refusal.value)

    monkeypatch.setenv(settings.BACKEND_VARIABLE, "off")
    register()


def test_only_vllm_ascend_can_do_without_the_allocators_layouts(monkeypatch):
    from vllm_attn_plugin.platforms.policies import POLICIES

    monkeypatch.delattr("vllm.v1.attention.backend.AttentionBackend.supported_kv_cache_layouts")
    lacking = {name for name, policy in POLICIES.items() if compat.unsupported_engine(policy.engine_api)}
    assert lacking == POLICIES.keys() - {"ascend"}


def test_the_cpu_platform_needs_the_standalone_runner_and_experts_without_lora(tmp_path, monkeypatch):
    monkeypatch.delattr("vllm.platforms.interface.Platform.uses_standalone_cpu_model_runner", raising=False)
    (tmp_path / "config.json").write_text(json.dumps(checkpoints.GPT_OSS))
    both = r"serve on the CPU .*standalone.*Installed: vllm.*\n.*without LoRA"
    with pytest.raises(compat.UnsupportedEngineError, match=both):
        engine_config(tmp_path, skip_tokenizer_init=True, enable_lora=True)

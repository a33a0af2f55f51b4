"""A pytest plugin that points vLLM's own backend tests, from its sdist, at one of our backends.

`run.sh` uses it. `VLLM_ATTN_PLUGIN_BACKEND` names the kernel.
"""

import json
import os

import pytest

SHAPE = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
# The tests read only these models' configs. Small ones of the same kinds keep them quick on a CPU.
MISTRAL = SHAPE | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "dtype": "bfloat16"}
CONFIGS = {
    "Qwen/Qwen3-0.6B": MISTRAL | {"sliding_window": None},
    "microsoft/Phi-tiny-MoE-instruct": MISTRAL | {"sliding_window": 2047},
    "google/embeddinggemma-300m": MISTRAL | {"sliding_window": 257},
}


def pytest_configure():
    from vllm.plugins import load_general_plugins

    load_general_plugins()


@pytest.fixture
def default_vllm_config():
    from vllm.config import VllmConfig, set_current_vllm_config

    with set_current_vllm_config(config := VllmConfig()):
        yield config


@pytest.fixture(autouse=True)
def on_our_backend(request, monkeypatch, tmp_path):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    monkeypatch.chdir(tmp_path)
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    ours = [AttentionBackendEnum[f"PLUGIN_{os.environ['VLLM_ATTN_PLUGIN_BACKEND'].upper()}"]]
    compare = request.module._test_backend_correctness
    monkeypatch.setattr(
        request.module,
        "_test_backend_correctness",
        lambda batch, model, backends, *args, **options: compare(batch, model, ours, *args, **options),
    )

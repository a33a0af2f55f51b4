"""The engine starts on a sabotaged operator, notices, and still answers as transformers does."""

import pytest
import transformers

from tests.support import tiny_models
from tests.support.engines import TOLERANCE, engine, generate, generation_error, token_prompts
from tests.support.sabotage import FAULTS, sabotage
from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.route import FallbackError

pytest.importorskip("vllm")
pytestmark = pytest.mark.only_on("ascend", "xpu")


def windowed_model_with_sinks(folder):
    shape = tiny_models.SHAPE | {"num_key_value_heads": 1, "attention_multiplier": 0.125}
    config = transformers.GraniteSWAConfig(**shape, sliding_window=8, layer_types=["sliding_attention"] * 2)
    config.bos_token_id = config.eos_token_id = 1
    return tiny_models.save(transformers.GraniteSWAForCausalLM, config, folder)


def as_under_vllm_ascend(impl, cache):
    """A block of keys, then its values: the layout that torch-npu's cache write takes."""
    blocks, heads, block_size, _ = cache.shape
    return cache.transpose(1, 2).view(blocks, 2, block_size, heads, -1).unbind(1)


@pytest.fixture
def error_with(engine_kernel, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")  # fall back to torch: the interpreter is slow
    if engine_kernel == "ascend":
        monkeypatch.setattr(
            "vllm_attn_plugin.engine.backend.impl.PluginImpl.split_cache", as_under_vllm_ascend
        )

    def run(fault, strict=False):
        reference = windowed_model_with_sinks(tmp_path)
        sabotage(monkeypatch, engine_kernel, fault)
        with engine(tmp_path, engine_kernel, strict=strict, max_num_batched_tokens=32) as llm:
            outputs = generate(llm, token_prompts(5, 60), max_tokens=4)
        return max(generation_error(output, reference) for output in outputs)

    return run


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_and_the_answers_stay_right(error_with, fault, caplog):
    assert error_with(fault) < TOLERANCE["float16"]
    assert sum("failed its self-check" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("fault", ["window one key too wide", "dropped sinks"])
def test_without_the_check_the_answers_are_wrong(error_with, fault, monkeypatch):
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")
    assert error_with(fault) > TOLERANCE["float16"]


def test_strict_start_up_fails(error_with):
    with pytest.raises(FallbackError, match="failed its self-check"):
        error_with("wrong cache write", strict=True)

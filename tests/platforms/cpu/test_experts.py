"""Mixture-of-experts layers on the CPU platform. The sweep covers the other models' routers."""

import pytest
import torch

from tests.support import tiny_models
from tests.support.engines import assert_generates_like, engine, generate, token_prompts

pytest.importorskip("vllm")


def test_gpt_oss_generates_like_transformers(tmp_path):
    reference = tiny_models.gpt_oss(tmp_path)
    with engine(tmp_path, max_num_batched_tokens=48) as llm:
        assert_generates_like(reference, generate(llm, token_prompts(70, 9)))


@pytest.mark.parametrize(
    ("name", "options", "layer", "arguments"),
    [
        ("silu", {}, "SiluAndMul", []),
        ("silu", {"clamp_limit": 3.0}, "SiluAndMulWithClamp", [3.0]),
        ("gelu", {}, "GeluAndMul", []),
        ("gelu_tanh", {}, "GeluAndMul", ["tanh"]),
        ("swigluoai", {}, "SwigluOAIAndMul", []),
        (
            "swigluoai_uninterleave",
            {"clamp_limit": 3.0, "alpha": 2.0, "beta": 1.0},
            "SiluAndMulWithClamp",
            [3.0, 2.0, 1.0],
        ),
        ("swiglustep", {}, "SwigluStepAndMul", []),
        ("relu2_no_mul", {}, "ReLUSquaredActivation", []),
    ],
)
def test_an_activation_equals_vllms_own_layer(name, options, layer, arguments):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import activation

    from vllm_attn_plugin.platforms.cpu.experts import ApplyMoEActivationConfig, activate

    x = 8 * torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    with set_current_vllm_config(VllmConfig()):
        expected = getattr(activation, layer)(*arguments).forward_native(x)
    torch.testing.assert_close(activate(x, name, ApplyMoEActivationConfig(**options)), expected)


def test_an_unknown_activation_is_refused():
    from vllm_attn_plugin.platforms.cpu.experts import ApplyMoEActivationConfig, activate

    with pytest.raises(NotImplementedError, match="activation situ"):
        activate(torch.zeros(2), "situ", ApplyMoEActivationConfig())

"""A kernel is checked when vllm-omni builds a layer, and replaced or refused if it is wrong."""

import pytest
import torch

from tests.diffusion.oracle import SCALE, assert_matches, expected, random_inputs, span_mask
from tests.support.sabotage import sabotage
from vllm_attn_plugin import settings
from vllm_attn_plugin.checks import self_check
from vllm_attn_plugin.kernels.route import FallbackError, get_kernel

SPANS = [[(3, 6)]]
on_vendors = pytest.mark.only_on("ascend", "xpu")


def is_right(omni, **options):
    inputs = random_inputs(1, 8, 12)
    result = omni.attend(inputs, full_attn_spans=[[(5, 8)]], **options)
    return torch.allclose(result.double(), expected(*inputs, span_mask([[(5, 8)]], 8, 12)), atol=0.01)


def test_a_right_kernel_is_checked_once_before_any_forward(served, monkeypatch):
    with torch.device("meta"):  # as vllm-omni builds a model that it will shard
        layer = served.layer()
    assert layer.attention.layer.shared.routes.self_check.passed
    monkeypatch.setattr(self_check, "KernelCheck", lambda *args, **kwargs: pytest.fail("checked again"))
    assert is_right(served)
    keep = torch.arange(8)[None] % 2 == 0  # causal rows that share keys, which takes pages
    inputs = random_inputs(1, 8, 8)
    result = served.attend(inputs, full_attn_spans=SPANS, attn_mask=keep)
    assert_matches(result, expected(*inputs, span_mask(SPANS, 8, 8) & keep))


@on_vendors
def test_a_wrong_kernel_is_replaced_or_refused_when_the_layer_is_built(
    omni, engine_kernel, monkeypatch, caplog
):
    monkeypatch.setattr(get_kernel(engine_kernel), "fallback", "torch")  # Triton's interpreter is slow
    sabotage(monkeypatch, engine_kernel, "top-left alignment")
    omni.start(engine_kernel)
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")
    assert not is_right(omni)

    omni.restart()
    monkeypatch.delenv(settings.SELF_CHECK_VARIABLE)
    omni.layer()
    warnings = [line for line in caplog.messages if "failed its self-check" in line]
    assert len(warnings) == 2  # for packed keys, and for paged ones
    assert is_right(omni, fused=False)
    assert [line for line in caplog.messages if "failed its self-check" in line] == warnings

    omni.start(engine_kernel, strict=True)
    with pytest.raises(FallbackError, match="failed its self-check"):
        omni.layer()


@on_vendors
def test_a_fault_that_one_engine_found_is_unknown_to_another(omni, engine_kernel, monkeypatch):
    monkeypatch.setattr(get_kernel(engine_kernel), "fallback", "torch")
    omni.start(engine_kernel)
    with monkeypatch.context() as broken:
        sabotage(broken, engine_kernel, "top-left alignment")
        assert is_right(omni, fused=False)
    with pytest.raises(AssertionError, match="operator never ran"):
        is_right(omni)
    omni.restart()
    assert is_right(omni)


@on_vendors
def test_a_dtype_that_only_the_forward_reveals_is_checked_then(served, engine_kernel, monkeypatch):
    from vllm_omni.diffusion.attention.layer import Attention

    layer, inputs = Attention(2, 64, True, SCALE, 1), random_inputs(1, 4, 4)  # without a configuration
    with torch.autocast("cpu", torch.float16), served.running():
        assert_matches(layer(*inputs), expected(*inputs, span_mask([[]], 4, 4)))
    sabotage(monkeypatch, engine_kernel, "top-left alignment")
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(FallbackError, match="failed its self-check"):
        layer(*inputs)


@pytest.mark.only_on("xpu")
def test_a_rule_that_the_kernel_lacks_is_reported_only_when_it_comes(served):
    inputs = random_inputs(1, 8, 8, head_size=72)
    assert_matches(served.attend(inputs), expected(*inputs))
    with pytest.raises(FallbackError, match="Intel compiled no causal kernel"):
        served.attend(inputs, full_attn_spans=SPANS)

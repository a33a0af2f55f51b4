"""Whatever selection returns can really run, and every fallback is reported."""

import re

import pytest
import torch

from tests.support.lowering import lowered, result_of
from vllm_attn_plugin import Visibility, attention, settings
from vllm_attn_plugin.checks.case import Case, Inputs, mismatch, poison_for
from vllm_attn_plugin.kernels.route import FallbackError, choose_route, get_kernel, resolve
from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES
from vllm_attn_plugin.visibility.batch import HostBatch

ONES = (torch.ones(2, 1, 16),) * 3
BATCH = [Visibility(2, 2)]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("name", ["auto", *settings.KERNEL_NAMES])
def test_what_is_selected_can_run(kernel, name, dtype, device):
    """`kernel` makes this run beside each vendor's package too."""
    example = Case("", (Visibility(9, 9, window=4),), softcap=3.0, heads=1, kv_heads=1)
    inputs = Inputs.of(example, dtype, device, poison_for(get_kernel("xpu")))
    asked = resolve(name, device, strict=False)
    batch, shape = HostBatch.of(example.batch), example.layer(dtype, device)
    route = choose_route(asked, shape, shape.features | batch.features, strict=False)
    assert asked.unavailable(device) is route.kernel.unavailable(device) is None
    assert asked.name == name or name != kernel
    assert (route.reason is None) == (route.kernel is asked)
    out = result_of(route.lower(batch, shape, inputs.block_table), inputs)
    assert mismatch(out, inputs.reference()) is None


def test_an_unavailable_kernel_warns_once_with_the_cause(monkeypatch, caplog):
    monkeypatch.setenv(settings.BACKEND_VARIABLE, " XPU ")
    for _ in range(2):
        assert (attention(*ONES, BATCH) == 1).all()
    (warning,) = caplog.messages
    assert "No module named 'vllm_xpu_kernels'" in warning


def test_arguments_override_the_variables(monkeypatch):
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "xpu")
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    with pytest.raises(FallbackError, match="xpu kernel is unavailable"):
        attention(*ONES, BATCH)
    attention(*ONES, BATCH, strict=False)
    attention(*ONES, BATCH, kernel=" Torch")


def test_off_leaves_a_direct_call_its_default_kernel(monkeypatch):
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "off")
    assert (attention(*ONES, BATCH, strict=True) == 1).all()


@pytest.mark.parametrize("layout", ["paged", "packed"])
def test_a_lowering_prints_as_data(kernel, device, layout):
    case = Case("", (Visibility(9, 9, spans=[(2, 5)]), Visibility(1, 200)), layout=layout)
    text = repr(lowered(get_kernel(kernel), HostBatch.of(case.batch), Inputs.of(case, torch.float16, device)))
    assert re.match(r"\w+\(\w+=", text)
    assert " at 0x" not in text

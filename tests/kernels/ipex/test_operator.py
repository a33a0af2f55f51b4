"""The pieces on the real IPEX binary. The conformance suite checks the rest of the rule."""

import pytest
import torch

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import FINITE_POISON, Case, Inputs, mismatch

pytestmark = pytest.mark.only_on("ipex")

IMAGES = [(20 * n + 3, 20 * n + 15) for n in range(8)]


@pytest.mark.parametrize("layout", ["packed", "paged"])
@pytest.mark.parametrize(
    ("rule", "launches"),
    [
        ({}, 1),
        ({"window": 1}, 1),  # which IPEX would take for no window
        ({"spans": IMAGES}, 2),
        ({"spans": IMAGES, "window": 5, "clamp_spans": True}, 2),
        ({"spans": IMAGES, "window": 1, "clamp_spans": True}, 2),
    ],
    ids=["causal", "window of one", "spans", "clamped spans", "spans clamped to one"],
)
def test_the_compiled_operator_runs_once_or_twice(rule, launches, layout):
    case = Case(
        "test", (Visibility(160, 160, **rule), Visibility(1, 170, **rule)), layout=layout, softcap=3.0
    )
    inputs = Inputs.of(case, torch.bfloat16, torch.device("cpu"), FINITE_POISON)
    with torch.autograd.profiler.profile() as profile:
        out = inputs.attention("ipex")
    assert [event.name for event in profile.function_events].count(
        "torch_ipex::flash_attn_varlen_func"
    ) == launches
    assert mismatch(out, inputs.reference()) is None

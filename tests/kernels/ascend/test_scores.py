"""Soft cap and ALiBi: when they are fused, and that the self-check stands in front of both."""

import sys

import pytest
import torch

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import Case, check
from vllm_attn_plugin.checks.self_check import SelfCheck
from vllm_attn_plugin.kernels.ascend import softcap
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.models.spec import LayerSpec, MaskRule

pytestmark = pytest.mark.only_on("ascend")

CPU = torch.device("cpu")
CAPPED = Case("capped", (Visibility(1, 150), Visibility(3, 40)), softcap=2.0)
BIASED = Case("biased", (Visibility(1, 150), Visibility(30, 40)), alibi=True)


def checked_route(case):
    return SelfCheck().route(KERNEL, LayerSpec.of(case.layer(torch.float16, CPU), MaskRule()), CPU, False)


@pytest.mark.parametrize(("case", "fault"), [(CAPPED, "dropped soft cap"), (BIASED, "dropped bias")])
def test_the_self_check_routes_around_an_operator_that_drops_the_option(npu, monkeypatch, case, fault):
    assert checked_route(case).kernel is KERNEL
    for function, replacement in npu.faults.FAULTS[fault].items():
        monkeypatch.setattr(npu.behaviour, function, replacement)
    route = checked_route(case)
    assert route.failed and route.kernel is not KERNEL


def test_a_soft_cap_needs_the_package_and_a_910(npu, monkeypatch):
    monkeypatch.setattr(npu.npu, "DEVICE_NAME", "Ascend950DT")
    assert "none on this chip, Ascend950DT" in CAPPED.unsupported(KERNEL, torch.float16, CPU)
    monkeypatch.setitem(sys.modules, "flash_attn_npu_3", None)
    assert "flash-attn-npu is not installed" in CAPPED.unsupported(KERNEL, torch.float16, CPU)


def test_the_build_whose_scheduler_takes_only_a_flag(monkeypatch):
    import flash_attn_npu_3 as flash

    schedule, scale = flash.get_scheduler_metadata, CAPPED.scoring(CPU).scale

    def by_flag(has_softcap, **arguments):
        return schedule(**arguments, softcap=2.0 * has_softcap, softmax_scale=scale)

    monkeypatch.setattr(flash, "get_scheduler_metadata", by_flag)
    monkeypatch.setattr(softcap, "tiling_takes", softcap.tiling_takes.__wrapped__)
    assert check(CAPPED, KERNEL, torch.float16, CPU) is None

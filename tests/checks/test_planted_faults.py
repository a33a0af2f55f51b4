"""Faults that show only at a deployment's limits. `planted_suite.py` runs them all."""

from contextlib import nullcontext

import pytest
import torch

from tests.support.planted import planted
from vllm_attn_plugin.checks.limits import Limits
from vllm_attn_plugin.checks.self_check import SelfCheck
from vllm_attn_plugin.kernels.route import FallbackError, resolve
from vllm_attn_plugin.models.spec import LayerSpec, MaskRule, ScoreOptions

pytestmark = pytest.mark.only_on("ascend", "xpu")

CPU = torch.device("cpu")
SERVER = Limits(sequences=256, rows=4096, keys=32768, blocks=4000)
SMALL = Limits(sequences=8, rows=200, keys=1100, blocks=600)


def caught_at_start_up(kernel, fault, limits=SERVER):
    """The message, for a model with sinks whose layers slide and are full in turn."""
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_size": 64, "value_size": 64, "block_size": 128}
    sizes |= {"dtype": torch.bfloat16, "kv_dtype": torch.bfloat16}
    with planted(fault) if fault else nullcontext():
        for window in (1024, None):
            spec = LayerSpec(mask=MaskRule(window=window), scores=ScoreOptions(0.1, sinks=True), **sizes)
            try:
                SelfCheck().route(resolve(kernel, CPU, strict=True), spec, CPU, True, limits=limits)
            except FallbackError as error:
                assert "failed its self-check" in str(error)
                assert (" it raised " in str(error)) == fault.startswith("raises"), error
                return str(error)
    return None


def test_the_operator_as_it_is_passes(kernel):
    assert caught_at_start_up(kernel, None, SMALL) is None


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("ignores the scale", "scores are scaled by 0.125, not 0.1"),
        ("wrong beyond 4 sequences", "of sequence 4"),
        ("wrong beyond 128 rows", "row 128 of"),
        ("reads 256 keys at most", "key_len=257"),
        ("wrong beyond two pages", "key_len=257"),
        ("subtracts no maximum", "with large scores"),
        ("block ids cut to 8 bits", "key_len=384"),
        ("drops an exactly full last block", "key_len=128"),
        ("window too wide only beyond 256", "saw keys 0..1024 instead of 1..1024"),
    ],
)
def test_a_fault_beyond_small_batches_is_caught(kernel, fault, said):
    assert said in caught_at_start_up(kernel, fault, SMALL)


def test_a_fault_beyond_the_deployments_limits_costs_it_nothing(kernel):
    assert caught_at_start_up(kernel, "wrong beyond 64 sequences", SMALL) is None

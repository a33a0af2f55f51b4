"""The table names the kernel that runs, and a pass on a fallback never reads as a pass."""

import torch

from vllm_attn_plugin.checks.route_table import RouteRow, Verdict, describe, format_table, stock
from vllm_attn_plugin.kernels.route import Cause, RuledOut, choose_route, get_kernel
from vllm_attn_plugin.models.spec import LayerSpec, MaskRule, ScoreOptions

TRITON = get_kernel("triton")


def spec(head_size=64, **fields):
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_size": head_size, "value_size": head_size}
    return LayerSpec(**{"mask": MaskRule(), "dtype": torch.half, "kv_dtype": torch.half} | sizes | fields)


def routed(layer, checked=True, faulty=None, cause=Cause.SELF_CHECK):
    def shape(of):
        return of.shape(TRITON, torch.device("cpu"))

    faults = (RuledOut(TRITON, shape(faulty), "it failed", cause),) if faulty else ()
    route = choose_route(TRITON, shape(layer), layer.features, False, faults)
    return RouteRow.of("layer", "causal", route, checked, "you asked")


def test_a_route_is_reported_as_it_ends():
    def summary(row):
        return row.kernel, row.verdict, row.asked, row.cause

    assert summary(routed(spec())) == ("triton", Verdict.PASSED, None, None)
    assert summary(routed(spec(), checked=False)) == ("triton", Verdict.NOT_RUN, None, None)
    assert summary(routed(spec(), faulty=spec())) == ("torch", Verdict.FAILED, "triton", Cause.SELF_CHECK)
    assert summary(routed(spec(), faulty=spec(128))) == ("triton", Verdict.PASSED, None, None)
    assert summary(routed(spec(4096))) == ("torch", Verdict.PASSED, "triton", Cause.UNSUPPORTED)
    assert summary(routed(spec(), faulty=spec(), cause=Cause.UNSUPPORTED)) == summary(routed(spec(4096)))


def test_ranks_share_a_row_unless_they_differ():
    good, bad = routed(spec()), routed(spec(), faulty=spec())
    mended = RouteRow("", "causal, window 8", stock("FLASH_ATTN"), mends=("window",))
    routes = [mended._replace(layer=name, rank=rank) for name in "abc" for rank in (0, 1)]
    assert format_table([*routes, good, bad._replace(rank=1)]).splitlines() == [
        "layers  attention         runs on           self-check  notes",
        "3       causal, window 8  stock:FLASH_ATTN  not run     mended: window",
        "1       causal            triton            passed      on rank 0",
        "1       causal            torch             failed      fallback: triton was wrong; on rank 1",
        "triton, because you asked.",
    ]


def test_a_layer_in_words():
    layer = spec(mask=MaskRule(window=24), scores=ScoreOptions(sinks=True), kv_dtype=torch.float8_e5m2)
    assert describe(layer) == "causal, window 24, sinks, float8_e5m2 cache, 4/2 heads of 64"

"""Causal flags that only the device knows, and graphs that follow the engine's tensors."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.kernels.xpu.steps import CPU, HALF, device_batch, run_step
from tests.support.lowering import lowered, result_of
from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import FINITE_POISON, Case, Inputs, mismatch
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.xpu import operators

pytestmark = pytest.mark.only_on("xpu")

# DiffusionGemma's two kinds of layer, and common ones. Each is (head size, window).
layers = pytest.mark.parametrize(("head_size", "window"), [(256, 5), (512, None), (64, None), (128, 5)])
flag_types = pytest.mark.parametrize("flags", [torch.bool, torch.int32], ids=str)


def step(head_size, window, *sequences):
    """Each sequence is (rows, keys, causal)."""
    rules = tuple(Visibility(rows, keys, causal=causal, window=window) for rows, keys, causal in sequences)
    case = Case("test", rules, layout="interleaved", block_size=64, heads=2, kv_heads=1, head_size=head_size)
    return Inputs.of(case, HALF, CPU, FINITE_POISON)


def mixed_step(head_size, window):
    return step(head_size, window, (20, 20, True), (8, 90, False), (1, 70, True), (8, 8, False), (0, 0, True))


@layers
@flag_types
def test_mixed_flags_take_two_calls(calls, head_size, window, flags):
    assert not operators.takes("dynamic_causal")
    inputs = mixed_step(head_size, window)
    assert mismatch(run_step(device_batch(inputs.case.batch, flags), inputs), inputs.reference()) is None
    assert [call.key_address for call in calls] == [inputs.key.data_ptr()] * 2


@layers
@flag_types
def test_nothing_is_read_from_the_device(head_size, window, flags):
    """Meta tensors have no values, so reading one raises."""
    meta, inputs, launches = torch.device("meta"), mixed_step(head_size, window), []
    tensors = {name: getattr(inputs, name).to(meta) for name in ("query", "key", "value", "block_table")}
    with torch.library._scoped_library("_vllm_fa2_C", "FRAGMENT") as library:
        library.impl("varlen_fwd", lambda q, *others: launches.append(q) or [q, q], "Meta")
        run_step(device_batch(inputs.case.batch, flags, meta), replace(inputs, **tensors))
    assert len(launches) == 2


@layers
@pytest.mark.parametrize(
    ("rows", "flags"), [(1, None), (4, None), (4, torch.bool), (20, torch.int32)], ids=str
)
def test_a_captured_graph_follows_flags_lengths_tables_and_padding(
    monkeypatch, head_size, window, rows, flags
):
    first = step(head_size, window, *[(rows, rows, True)] * 3)
    # An engine's buffers are larger than the batch that it captures on.
    cache = torch.zeros(8, 64, 1, 2 * head_size, dtype=HALF)
    table = torch.zeros(3, 4, dtype=torch.int32)
    buffers = replace(first, key=cache[..., :head_size], value=cache[..., head_size:], block_table=table)
    batch = device_batch(first.case.batch, flags)
    # Like a device's graph, this keeps the operators and their tensors, and none of the Python.
    result_of(lowering := lowered(get_kernel("xpu"), batch, buffers), buffers)  # the warm-up
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    graph = make_fx(lambda query: result_of(lowering, replace(buffers, query=query)))(first.query)

    for flipped in (False, flags is not None):
        later = step(
            head_size,
            window,
            (rows, 130 + flipped, not flipped),
            (rows, 40, flipped or not flags),
            (0, 0, True),
        )
        now = device_batch(later.case.batch, flags)
        for name in ("query_starts", "key_lens", "causal")[: 3 if flags else 2]:
            getattr(batch, name).copy_(getattr(now, name))
        table[:, :3] = later.block_table
        cache[: len(later.key)] = torch.cat([later.key, later.value], -1)
        out = graph(torch.cat([later.query, torch.full_like(later.query[:rows], torch.nan)]))
        assert mismatch(out[:-rows], later.reference()) is None
        assert not out[-rows:].any()


@pytest.fixture
def launches(monkeypatch):
    """Gives the wrapper the `dynamic_causal` argument that vLLM's flash backend passes on CUDA."""
    interface, made = operators._interface(), []
    released = interface.flash_attn_varlen_func

    def flash_attn_varlen_func(*, dynamic_causal=None, **options):
        return released(**options) if dynamic_causal is None else at_once(dynamic_causal, **options)

    def at_once(dynamic_causal, *, q, out, cu_seqlens_q, causal, window_size, **options):
        made.append((causal, window_size, dynamic_causal.dtype))
        # Nothing here can ask for a kernel that only the new release has.
        far = (2**20, 2**20) if window_size == (-1, -1) else window_size
        either = [
            released(q=q, cu_seqlens_q=cu_seqlens_q, causal=flag, window_size=far, **options)
            for flag in (True, False)
        ]
        flags = dynamic_causal.bool().repeat_interleave(cu_seqlens_q.diff())
        return torch.where(flags[:, None, None], *either, out=out)

    monkeypatch.setattr(interface, "flash_attn_varlen_func", flash_attn_varlen_func)
    return made


@flag_types
@pytest.mark.parametrize(("window", "causal", "edges"), [(None, True, (-1, -1)), (5, False, (4, 4))])
def test_one_launch_where_the_wrapper_has_dynamic_causal(launches, flags, window, causal, edges):
    inputs = mixed_step(256, window)
    assert mismatch(run_step(device_batch(inputs.case.batch, flags), inputs), inputs.reference()) is None
    assert launches[1:] == [(causal, edges, torch.int32)]  # after its check


@pytest.mark.parametrize("fault", ["ignored", "raises"])
def test_two_launches_where_dynamic_causal_fails_its_check(calls, caplog, monkeypatch, fault):
    released = operators.varlen_function()

    def flash_attn_varlen_func(*, dynamic_causal=None, **options):
        if fault == "raises" and dynamic_causal is not None:
            raise RuntimeError("unsupported on this card")
        return released(**options)

    monkeypatch.setattr(operators._interface(), "flash_attn_varlen_func", flash_attn_varlen_func)
    inputs = mixed_step(256, 5)
    for _ in range(2):
        calls.clear()
        out = run_step(device_batch(inputs.case.batch, torch.bool), inputs)
        assert mismatch(out, inputs.reference()) is None
    assert len(calls) == 2
    (warning,) = caplog.messages
    assert "dynamic_causal failed its check" in warning


def test_a_drafters_keys_may_outrun_the_hosts_lengths():
    inputs = step(512, None, (3, 65, False), (2, 21, False))
    batch = device_batch(inputs.case.batch)
    stale = replace(batch, key_bounds=batch.key_bounds - 1, bounds_are_exact=False, most_keys=65)
    assert mismatch(run_step(stale, inputs), inputs.reference()) is None

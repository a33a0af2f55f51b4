"""A plan follows the engine's device tensors: replayed in a GPU's graph, or rerun by the interpreter."""

from copy import copy
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import Case, Inputs, mismatch
from vllm_attn_plugin.cli.bench.metadata import common_metadata
from vllm_attn_plugin.engine.backend.step import Step
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.route import choose_route, get_kernel
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.kernels.triton.cache_write import write_cache
from vllm_attn_plugin.models.spec import Direction, MaskRule
from vllm_attn_plugin.visibility.reference import reference_attention

SEQUENCES, BLOCK, BLOCKS, HEAD_SIZE = 4, 16, 80, 64
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run(step, operands, window=None, others=()):
    mask = MaskRule(Direction.BY_SEQUENCE, window, spans=True)
    shape = LayerShape.of(*operands[:3], operands.scoring)
    route = choose_route(get_kernel("triton"), shape, mask.features, strict=True)
    step.lowering(mask, shape, route, others).run(operands)


def captured(layer, device):
    layer()
    if device.type == "cpu":
        return layer
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer()
    return graph.replay


@pytest.mark.parametrize("flag_dtype", [torch.bool, torch.int32])
@pytest.mark.parametrize(("rows", "window"), [(1, None), (4, 3), (4, None), (40, 100)])
def test_a_replay_sees_new_lengths_tables_flags_and_padding(device, rows, window, flag_dtype):
    random = torch.Generator().manual_seed(0)
    query, new_key, new_value = (
        torch.randn(SEQUENCES * rows, heads, HEAD_SIZE, generator=random).to(device, torch.float16)
        for heads in (4, 2, 2)
    )
    cache = torch.randn(SEQUENCES * BLOCKS, BLOCK, 2, 2 * HEAD_SIZE, generator=random).to(
        device, torch.float16
    )
    (key, value), out, scoring = cache.split(HEAD_SIZE, -1), torch.empty_like(query), Scoring(HEAD_SIZE**-0.5)
    slots = torch.full((len(query),), -1, device=device)

    # As vLLM captures: short sequences, and the model's whole context as the longest.
    common = common_metadata((Visibility(rows, rows),) * SEQUENCES, BLOCK, device)
    common.block_table_tensor = torch.zeros(SEQUENCES, BLOCKS, dtype=torch.int32, device=device)
    common.causal, common.max_seq_len = torch.ones(SEQUENCES, dtype=flag_dtype, device=device), BLOCK * BLOCKS
    kernel, step = get_kernel("triton"), Step.of(common)

    def layer():
        kernel.write_cache(CacheWrite(new_key, new_value, key, value, slots, scoring))
        run(step, Operands(query, key, value, out, scoring), window)

    replay = captured(layer, device)
    for lengths, flags in (
        ([1280, 41, 700, 64], [1, 0, 0, 1]),
        ([65, 1100], [0, 1]),
        ([40, 129, 513], [1, 1, 0]),
    ):
        real, padding = len(lengths) * rows, [0] * (SEQUENCES - len(lengths))
        table = torch.randperm(SEQUENCES * BLOCKS, generator=random).view(SEQUENCES, -1)
        places = [
            (blocks[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[:n]
            for blocks, n in zip(table, lengths, strict=False)
        ]
        common.block_table_tensor.copy_(table)
        common.seq_lens.copy_(torch.tensor(lengths + padding))
        common.causal.copy_(torch.tensor(flags + padding))
        common.query_start_loc.copy_((torch.arange(SEQUENCES + 1) * rows).clamp(max=real))
        slots.fill_(-1)[:real] = torch.cat([place[-rows:] for place in places])
        out.fill_(torch.nan)
        replay()

        assert torch.equal(key.flatten(0, 1)[slots[:real]], new_key[:real])
        batch = [
            Visibility(rows, n, causal=flag, window=window) for n, flag in zip(lengths, flags, strict=True)
        ]
        packed = (tensor.flatten(0, 1)[torch.cat(places)] for tensor in (key, value))
        assert mismatch(out[:real], reference_attention(query[:real], *packed, batch).cpu()) is None
        assert out[real:].isfinite().all()


def test_a_replay_sees_new_fp8_scales(device):
    inputs = Inputs.of(Case("", (Visibility(1, 40),), fp8=torch.float8_e5m2), torch.float16, device)
    scales, out = torch.ones(2, device=device), torch.empty_like(inputs.query)
    scoring = replace(inputs.scoring, k_scale=1.0, v_scale=1.0, device_scales=tuple(scales))
    rows, stored = torch.full((1, 2, 64), 3.0).to(inputs.query), torch.zeros(2, 1, 1, 2, 64).to(inputs.key)
    step, slot = Step.of(common_metadata(inputs.case.batch, 128, device)), torch.tensor([0], device=device)
    step.block_table = inputs.block_table

    def layer():
        write_cache(CacheWrite(rows, rows, *stored, slot, scoring))
        run(step, Operands(inputs.query, inputs.key, inputs.value, out, scoring))

    replay = captured(layer, device)
    scales.copy_(torch.tensor([inputs.scoring.k_scale, inputs.scoring.v_scale]))
    replay()
    assert mismatch(out, inputs.reference()) is None
    assert stored.float()[:, 0, 0, 0, 0].tolist() == [3 / inputs.scoring.k_scale, 3 / inputs.scoring.v_scale]


@pytest.mark.parametrize(
    ("second_batch", "own_fields", "lowerings"),
    [
        ((Visibility(9, 70), Visibility(1, 40)), (), 1),
        ((Visibility(9, 50), Visibility(1, 30)), ("seq_lens",), 2),
        ((Visibility(4, 70), Visibility(6, 40)), ("query_start_loc", "query_start_loc_cpu"), 2),
        ((Visibility(9, 70, causal=False), Visibility(1, 40, causal=False)), ("causal",), 2),
        ((Visibility(9, 70, spans=[(65, 70)]), Visibility(1, 40)), ("mm_req_doc_ranges",), 2),
    ],
    ids=["tables", "keys", "queries", "flags", "spans"],
)
def test_cache_groups_share_a_lowering_if_only_their_tables_differ(
    device, monkeypatch, second_batch, own_fields, lowerings
):
    spans = [(62, 66)] if second_batch[0].spans else []
    first, second = (
        Inputs.of(Case("", batch, layout="paged", block_size=BLOCK), torch.float16, device)
        for batch in ((Visibility(9, 70, spans=spans), Visibility(1, 40)), second_batch)
    )
    blocks = len(second.key)
    second = replace(second, key=second.key.flip(0), value=second.value.flip(0))
    common, own = (common_metadata(each.case.batch, BLOCK, device) for each in (first, second))
    common.block_table_tensor, own.causal = first.block_table, second_batch[0].causal
    other = copy(common)
    other.block_table_tensor = blocks - 1 - second.block_table
    vars(other).update({name: getattr(own, name) for name in own_fields})
    lower = Mock(wraps=get_kernel("triton").lower)
    monkeypatch.setattr(get_kernel("triton"), "lower", lower)

    steps = [Step.of(common), Step.of(other)]
    for step, inputs in zip(steps, (first, second), strict=True):
        run(step, operands := inputs.operands(), others=steps)
        assert mismatch(operands.out, inputs.reference()) is None
    assert lower.call_count == lowerings


def test_a_step_keeps_its_lengths_when_the_engine_rewrites_its_own():
    common = common_metadata((Visibility(3, 70), Visibility(1, 40)), BLOCK, torch.device("cpu"))
    step = Step.of(common)
    common.query_start_loc_cpu.zero_()
    common.seq_lens_cpu_upper_bound.zero_()
    assert (step.batch.query_lens.tolist(), step.batch.key_bounds.tolist()) == ([3, 1], [70, 40])


SHAPES = [
    (Visibility(1, 1),),
    (Visibility(16, 16),),
    (Visibility(1, 9000),) * 16,
    (Visibility(17, 17, spans=[(1, 5)]), Visibility(1, 300)),
    (Visibility(1024, 3000, spans=[(2000, 2100), (2500, 2600)], window=900), *(Visibility(1, 33),) * 40),
    (Visibility(300, 300, causal=False), Visibility(2, 70, window=1)),
]


@needs_gpu
def test_only_the_first_batch_compiles(device, monkeypatch):
    from triton import knobs

    first, *others = (Case("", batch, heads=6, kv_heads=2) for batch in SHAPES)
    Inputs.of(first, torch.bfloat16, device).attention("triton")
    compiled = []
    monkeypatch.setattr(
        knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"])
    )
    for case in others:
        Inputs.of(case, torch.bfloat16, device).attention("triton")
    assert not compiled
    Inputs.of(replace(first, heads=10), torch.bfloat16, device).attention("triton")
    assert compiled


@needs_gpu
def test_strides_of_packed_keys_and_the_forms_of_flags_and_scales_compile_nothing(device, monkeypatch):
    from triton import knobs

    def attend(inputs, causal=True):
        common = common_metadata(inputs.case.batch, 128, device)
        common.causal, common.block_table_tensor = causal, inputs.block_table
        run(Step.of(common), operands := inputs.operands())
        assert mismatch(operands.out, inputs.reference()) is None

    packed, paged = (
        Inputs.of(Case("", (Visibility(9, 9),), **options), torch.bfloat16, device)
        for options in ({"layout": "packed"}, {"fp8": torch.float8_e4m3fn})
    )
    attend(packed)
    attend(paged)
    compiled = []
    monkeypatch.setattr(
        knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"])
    )
    query, key, value = torch.cat([packed.query, packed.key, packed.value], 1).split([4, 2, 2], 1)
    attend(replace(packed, query=query, key=key, value=value))
    scales = torch.tensor([paged.scoring.k_scale, paged.scoring.v_scale], device=device)
    attend(replace(paged, scoring=replace(paged.scoring, device_scales=tuple(scales))))
    attend(paged, causal=torch.ones(1, dtype=torch.bool, device=device))
    assert not compiled


@needs_gpu
@pytest.mark.parametrize("batch", SHAPES)
def test_a_step_never_waits_for_the_device(device, batch):
    inputs = Inputs.of(Case("", batch), torch.bfloat16, device)
    common, out = common_metadata(batch, 128, device), torch.empty_like(inputs.query)
    common.causal = torch.ones(len(batch), dtype=torch.int32, device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(Step.of(common), Operands(inputs.query, inputs.key, inputs.value, out, inputs.scoring))
        with pytest.raises(RuntimeError, match="synchronizing"):
            out.cpu()
    finally:
        torch.cuda.set_sync_debug_mode("default")

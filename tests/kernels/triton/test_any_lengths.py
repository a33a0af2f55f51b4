"""Under `cudagraph_mode=FULL`, one captured launch serves any query lengths."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import mismatch
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.kernels.triton.any_lengths import schedule_any_lengths
from vllm_attn_plugin.visibility.device_batch import DeviceBatch
from vllm_attn_plugin.visibility.reference import reference_attention

BLOCK, BLOCKS = 16, 40


def as_captured(sequences, rows, device):
    """The host only ever knows this dummy batch."""
    lengths = np.full(sequences, rows // sequences)
    lengths[-1] += rows % sequences
    starts, keys = (torch.tensor(each, device=device).int() for each in ([0, *lengths.cumsum()], lengths))
    return DeviceBatch(lengths, starts, keys, lengths, most_keys=BLOCK * BLOCKS, query_lens_vary=True)


def rewrite(batch, query_lens, key_lens):
    padding = [0] * (len(batch) - len(query_lens))
    batch.query_starts.copy_(torch.tensor([0, *query_lens, *padding]).cumsum(0))
    batch.key_lens.copy_(torch.tensor([*key_lens, *padding]))


@given(
    st.lists(st.integers(1, 40) | st.integers(1, 300), min_size=1, max_size=6), st.integers(0, 2), st.data()
)
def test_every_row_is_listed_once(lengths, spare, data):
    group, cpu = data.draw(st.sampled_from([1, 3, 4, 64])), torch.device("cpu")
    batch = as_captured(len(lengths) + spare, sum(lengths) + spare, cpu)
    rewrite(batch, lengths, lengths)
    listed = [np.zeros(length * group) for length in (*lengths, *[0] * spare)]
    for grid in schedule_any_lengths(
        batch, 640, LayerShape(cpu, torch.half, torch.half, group, 1, 64, 64, 16)
    ):
        for sequence, tile in grid.work.tolist():
            listed[sequence][tile * grid.tile.rows : (tile + 1) * grid.tile.rows] += 1
    assert (np.concatenate(listed) == 1).all()


def test_a_replay_follows_new_query_lengths(device):
    random, batch = torch.Generator().manual_seed(0), as_captured(3, 48, device)
    query, key, value = (
        torch.randn(*size, 32, generator=random).to(device, torch.float16)
        for size in ((48, 2), (3 * BLOCKS, BLOCK, 1), (3 * BLOCKS, BLOCK, 1))
    )
    table = torch.arange(3 * BLOCKS, dtype=torch.int32, device=device).view(3, -1)
    operands = Operands(query, key, value, out := torch.empty_like(query), Scoring(32**-0.5))

    def replay():
        get_kernel("triton").lower(batch, LayerShape.of(query, key, value, operands.scoring), table).run(
            operands
        )

    if device.type == "cuda":
        replay()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replay()
        replay = graph.replay
    for query_lens, key_lens in (([1, 45, 2], [640, 100, 2]), ([48], [48]), ([1, 1], [7, 300])):
        rewrite(batch, query_lens, key_lens)
        replay()
        packed = (
            torch.cat([cache.view(3, -1, 1, 32)[row, :count] for row, count in enumerate(key_lens)]).cpu()
            for cache in (key, value)
        )
        rows, rules = sum(query_lens), list(map(Visibility, query_lens, key_lens))
        assert mismatch(out[:rows], reference_attention(query[:rows].cpu(), *packed, rules)) is None

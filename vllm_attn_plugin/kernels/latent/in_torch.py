"""The `torch` kernel of latent attention. It computes in float32, a few rows at a time."""

from collections.abc import Iterator

import torch

from vllm_attn_plugin.kernels.latent.call import LatentCall, Listed, Paged
from vllm_attn_plugin.kernels.latent.formats import read_sequence, read_vectors

MOST_VALUES = 2**24  # in one tensor of scores or gathered vectors
# Some rows, their vectors (`[keys, width]` for all, or `[rows, keys, width]`), and which of those each sees.
Piece = tuple[slice, torch.Tensor, torch.Tensor]


def attend(call: LatentCall) -> torch.Tensor:
    query, first = torch.cat(call.query_parts, -1), call.sources[0]
    out = query.new_zeros(*query.shape[:2], call.value_size)
    lists = [each for each in call.sources if isinstance(each, Listed)]
    for rows, vectors, seen in (
        _ranges(first, query.shape[1]) if isinstance(first, Paged) else _lists(lists, query)
    ):
        scores = query[rows].float() @ vectors.mT * (call.scale * call.cache_scale)
        scores.masked_fill_(~seen[:, None], -torch.inf)
        log_total = scores.logsumexp(2, keepdim=True)
        if call.sinks is not None:
            log_total = torch.logaddexp(log_total, call.sinks[: query.shape[1], None].float())
        weights = scores.sub_(log_total.clamp(min=torch.finfo(torch.float32).min)).exp_()
        out[rows] = weights @ vectors[..., : call.value_size] * call.cache_scale
    return out


def _ranges(source: Paged, heads: int) -> Iterator[Piece]:
    """A sequence's vectors are read once, for all of its rows."""
    sequences, counts = source.sequences.unique_consecutive(return_counts=True)
    end = 0
    for sequence, count in zip(sequences.tolist(), counts.tolist(), strict=True):
        start, end = end, end + count
        if (longest := int(source.lengths[start:end].max())) <= 0:
            continue
        positions = torch.arange(longest, device=source.cache.device)
        vectors = read_sequence(source.cache, source.block_table[sequence], longest)
        step = max(MOST_VALUES // (heads * longest), 1)
        for first in range(start, end, step):
            lengths = source.lengths[rows := slice(first, min(first + step, end))]
            most = max(int(lengths.max()), 1)
            yield rows, vectors[:most], positions[:most] < lengths[:, None]


def _lists(sources: list[Listed], query: torch.Tensor) -> Iterator[Piece]:
    widths = list(map(_longest, sources))
    step = max(MOST_VALUES // max(sum(widths) * query.shape[2], 1), 1)
    for first in range(0, len(query) if sum(widths) else 0, step):
        rows, vectors, seen = slice(first, min(first + step, len(query))), [], []
        for (cache, slots, lengths), width in zip(sources, widths, strict=True):
            own = slots[rows, :width]
            seen.append((own >= 0) & (own < cache.shape[:2].numel()))
            if lengths is not None:
                seen[-1] &= torch.arange(own.shape[1], device=own.device) < lengths[rows, None]
            vectors.append(read_vectors(cache, own.where(seen[-1], 0)).masked_fill_(~seen[-1][..., None], 0))
        yield rows, torch.cat(vectors, 1), torch.cat(seen, 1)


def _longest(source: Listed) -> int:
    if source.lengths is not None:
        return int(source.lengths.max())
    used = (source.slots >= 0).any(0).nonzero()
    return int(used[-1]) + 1 if len(used) else 0

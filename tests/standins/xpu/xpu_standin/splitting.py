"""How the decode kernel splits a sequence's keys, on a card of 20 Xe cores."""

import torch

from xpu_standin.compiled import decode_tile

CORES = 20


def split_count(sequences, heads, kv_heads, most_keys, block_size):
    """It follows the caller's bound, and not the real lengths."""
    tile = decode_tile(block_size)
    tiles, slots, groups = -(-most_keys // tile), CORES * 64 // tile, sequences * kv_heads
    if tiles < 16 or (groups >= slots and tiles < 64):
        return 1
    wanted = max(-(-4 * slots // groups), tiles // 12)
    return min(wanted, max(2, 128 * CORES // (sequences * heads)), tiles // 4, 32, tile)


def is_split(keys, block_size):
    """A short sequence stays whole, whatever the count."""
    return keys >= 32 * decode_tile(block_size)


def rounding_error(scores, values, splits, dtype):
    """What one row loses because each split's sum is stored in `dtype` before it is normalised."""
    scores = scores.view(values.shape[1], -1, len(values))
    total, error = scores.logsumexp(-1, keepdim=True), 0
    for part, its_values in zip(scores.chunk(splits, -1), values.float().chunk(splits), strict=True):
        top = part.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
        exact = (part - top).exp() @ its_values.transpose(0, 1)
        error = error + (exact.to(dtype).float() - exact) * (top - total).exp()
    return error.flatten(0, 1)[None]

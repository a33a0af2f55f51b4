"""What the operators compute, one fact of the vendor's contract to a function."""

import torch

MAX = 2147483647
ROWS_PER_TILE = 256


def band(sparse_mode, mask, pre_tokens, next_tokens):
    """How many keys before and after the diagonal a row sees, both ends included. None is all keys."""
    if mask is None:  # whatever the mode and the window say
        return None
    return (pre_tokens, next_tokens) if sparse_mode == 4 else (MAX, 0)


def diagonal(query_len, key_len):
    """The key on row 0's diagonal in modes 3 and 4, which align to the bottom right."""
    return key_len - query_len


def hides(mask_entries):
    """True, or 1, hides a key: the opposite of torch."""
    return mask_entries != 0


def sink_logits(sinks):
    """The extra logit in each head's softmax, or None."""
    return sinks


def biased(scores, bias):
    """`pse_shift` is added after the scale."""
    return scores + bias


def capped(scores, softcap):
    return softcap * torch.tanh(scores / softcap)


def log_sum_exp(row_max, row_sum):
    """The inference operator's second result. A row with no keys gets plus infinity."""
    return torch.where(row_sum > 0, row_max + row_sum.log(), torch.inf)


def store(rows, cache, slots):
    """The manual forbids negative slots; the A2 and A3 kernels skip them."""
    real = slots >= 0
    cache[slots[real] // cache.shape[1], slots[real] % cache.shape[1]] = rows[real]


def attend(query, read, key_len, scale, sinks, sparse_mode, mask, pre_tokens, next_tokens, adjust=None):
    """One sequence's output, row maxima and row sums. `read(keys)` gives its keys and values.

    `adjust(scores, rows, keys)` changes the scaled scores, which are (KV heads, group, rows, keys).
    """
    out, sinks = torch.zeros(query.shape), sink_logits(sinks)
    row_max, row_sum = torch.zeros(2, *query.shape[:2])
    reach = band(sparse_mode, mask, pre_tokens, next_tokens)
    offset = 0 if sparse_mode == 2 else diagonal(len(query), key_len)
    for first in range(0, len(query), ROWS_PER_TILE):
        rows = slice(first, min(first + ROWS_PER_TILE, len(query)))
        low, high = 0, key_len
        if reach is not None:
            low, high = max(first + offset - reach[0], 0), min(rows.stop + offset + reach[1], key_len)
        if low >= high:
            continue
        keys = torch.arange(low, high)
        key, value = (tensor.float().transpose(0, 1)[:, None] for tensor in read(keys))
        scores = query[rows].float().transpose(0, 1).unflatten(0, (len(key), -1)) @ key.mT * scale
        if adjust is not None:
            scores = adjust(scores, rows, keys)
        if reach is not None:
            ahead = keys - torch.arange(rows.start, rows.stop)[:, None] - offset
            scores.masked_fill_(
                _masked(mask, ahead - reach[1]) | _masked(mask, -ahead - reach[0]), -torch.inf
            )
        peak = scores.amax(-1, keepdim=True).clamp(min=-1e30)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        with_sink = total if sinks is None else total + (sinks.float().view(len(key), -1, 1, 1) - peak).exp()
        result = (weights @ value / with_sink).masked_fill(total == 0, 0)
        out[rows, :, : value.shape[-1]] = result.flatten(0, 1).transpose(0, 1)
        row_max[rows], row_sum[rows] = (tensor.flatten(0, 1)[..., 0].T for tensor in (peak, total))
    if reach is not None and sparse_mode != 2 and 0 < key_len < len(query):
        out.fill_(torch.nan)  # the manual and the kernel align such rows differently
    return out.to(query.dtype), row_max, row_sum


def _masked(mask, past_edge):
    """Each edge of the band is read from the compressed mask, whose content nothing validates."""
    middle = len(mask) // 2
    return hides(mask[middle])[middle + past_edge.clamp(-middle, middle - 1)]

"""What a mask means, and whether it amounts to dropping keys, which a fused kernel can do."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from vllm_attn_plugin.diffusion.rule import Rule
from vllm_attn_plugin.kernels.transfer import to_device

# A kernel gets a sequence for each straight stretch of a mask's edge. Many short sequences are slower than
# SDPA, so these limit how often the edge may bend.
FREE_BENDS, ROWS_PER_BEND = 16, 16


class KeptKeys(NamedTuple):
    """A mask in a form that a fused kernel can run, with no bias.

    Each row sees the first `seen` of the keys that its rule allows and its sample's `flags` keep.
    """

    flags: bytes | None  # bool [samples, keys]; None if every key is kept
    seen: bytes | None = None  # int64 [samples, queries]: how many; None if as many as the rule allows


class DenseMask(NamedTuple):
    """The mask and the rule together, ready for SDPA. Both tensors broadcast over the scores."""

    mask: torch.Tensor  # True to keep, or a bias in the query's dtype; hides no row entirely
    blind: torch.Tensor | None  # the rows that see no key, if there are any


ALL_KEYS = KeptKeys(None)


def inspect_mask(mask: torch.Tensor, rule: Rule, heads: int, dtype: torch.dtype) -> KeptKeys | DenseMask:
    """What `rule` and `mask` allow together: `KeptKeys` if possible, or else dense. Waits for the device."""
    mask = _as_4d(mask, rule, heads)
    is_per_key = mask.shape[1:3] == (1, 1)
    # A small mask is read on the host, which takes one wait.
    allowed, bias = _meaning(mask.to("cpu", copy=True) if is_per_key else mask)
    if bias is None and is_per_key:
        return KeptKeys(_flags(allowed[:, 0, 0], rule))
    if bias is None and allowed.all():
        return ALL_KEYS
    allowed = allowed.to(mask.device)
    dropped = ~allowed
    if (visible := _visible(rule, mask.device)) is not None:
        allowed, dropped = allowed & visible, dropped & visible
    if bias is not None:
        return _dense_bias(mask, allowed, dtype)
    dropped_keys, seen_keys = (each.flatten(1, 2).any(1) for each in (dropped, allowed))
    if not (dropped_keys & seen_keys).any():
        return KeptKeys(_flags(~dropped_keys, rule))
    if kept := _first_keys(allowed, seen_keys, visible, rule):
        return kept
    blind = ~allowed.any(-1, keepdim=True)
    return DenseMask(allowed | blind, blind if blind.any() else None)


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """The view of `tensor` in which each axis that `expand` made has size 1."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _first_keys(
    allowed: torch.Tensor, keep: torch.Tensor, visible: torch.Tensor | None, rule: Rule
) -> KeptKeys | None:
    """`allowed` as `KeptKeys` if its rows differ only in where they stop, or else None.

    That covers causal masks, spans, blocks, and rows that see nothing, unless the edge bends too often.
    """
    shape = (rule.samples, rule.query_len)
    counts = allowed[:, 0].sum(-1, dtype=torch.int32).expand(shape)
    seen = counts.cpu().numpy().astype(np.int64)
    if np.count_nonzero(np.diff(seen, 2)) > rule.samples * (FREE_BENDS + rule.query_len // ROWS_PER_BEND):
        return None
    rank = keep.cumsum(-1, dtype=torch.int32).expand(rule.samples, -1)
    last = pad(rank, (1, 0)).gather(1, to_device(rule.bounds()[0], keep.device, torch.int64)) + counts
    first_keys = keep[:, None, None] & (rank[:, None, None] <= last[:, None, :, None])
    if (allowed != (first_keys if visible is None else first_keys & visible)).any():
        return None
    return KeptKeys(_flags(keep, rule), seen.tobytes())


def _as_4d(mask: torch.Tensor, rule: Rule, heads: int) -> torch.Tensor:
    """`mask` with four axes, which broadcast over `[samples, heads, queries, keys]`.

    The rank alone declares the layout: with equal sizes, a wrong guess would raise no error.
    """
    full = {2: (rule.samples,), 3: (rule.samples, rule.query_len), 4: (rule.samples, heads, rule.query_len)}
    sizes = full.get(mask.dim())
    if (
        sizes is None
        or mask.shape[-1] != rule.key_len
        or any(given not in (1, size) for given, size in zip(mask.shape, sizes, strict=False))
    ):
        raise ValueError(
            f"attn_mask of shape {list(mask.shape)} fits none of [batch, keys], [batch, queries, keys] and "
            f"[batch, heads, queries, keys], for batch={rule.samples}, heads={heads}, "
            f"queries={rule.query_len} and keys={rule.key_len}. Any size but the last may be 1."
        )
    mask = unexpanded(mask)
    while mask.dim() < 4:
        mask = mask.unsqueeze(1)
    return mask.expand(-1, -1, -1, rule.key_len)


def _meaning(mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Where the mask keeps a key, and its bias if that makes any difference."""
    if mask.dtype == torch.bool:
        return mask, None
    if mask.is_complex():
        raise ValueError(f"attn_mask must be boolean, integer or floating, got {mask.dtype}")
    if not mask.is_floating_point():
        if (mask < 0).any():
            raise ValueError(
                "attn_mask is ambiguous: an integer mask means keep, but this one has negative values. "
                "Pass a boolean mask to keep keys, or a floating one to add a bias."
            )
        return mask != 0, None
    if not mask.max() < torch.inf:
        raise ValueError("attn_mask holds NaN or +inf, which no softmax survives. Hide keys with -inf.")
    # Models spell -inf as their dtype's lowest value, and bfloat16's survives a cast to float32.
    allowed = mask > max(torch.finfo(mask.dtype).min, torch.finfo(torch.bfloat16).min)
    return allowed, None if ((mask == 0) | ~allowed).all() else mask


def _visible(rule: Rule, device: torch.device) -> torch.Tensor | None:
    """The rule as `[samples, 1, queries, keys]`, or None if it hides nothing."""
    lo, hi = rule.bounds()
    if (hi - lo == rule.key_len).all():
        return None
    if (hi == hi[:, :1]).all() and not lo.any():
        lo, hi = lo[:, :1], hi[:, :1]
    keys = torch.arange(rule.key_len, dtype=torch.int32, device=device)
    return (keys >= to_device(lo[:, None, :, None], device)) & (
        keys < to_device(hi[:, None, :, None], device)
    )


def _flags(keep: torch.Tensor, rule: Rule) -> bytes | None:
    flags = keep.expand(rule.samples, -1).cpu().numpy()
    return None if flags.all() else flags.tobytes()


def _dense_bias(bias: torch.Tensor, allowed: torch.Tensor, dtype: torch.dtype) -> DenseMask:
    blind = ~allowed.any(-1, keepdim=True)
    bias = torch.where(allowed, bias.float(), -torch.inf).masked_fill_(blind, 0)
    # Softmax ignores a row's offset. Removing it lets the biases that matter survive half precision.
    bias -= bias.amax(-1, keepdim=True)
    return DenseMask(bias.to(dtype), blind if blind.any() else None)

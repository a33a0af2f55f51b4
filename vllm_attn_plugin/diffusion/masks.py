"""What a mask means, and whether it amounts to dropping keys, which a fused kernel can do."""

from typing import NamedTuple

import torch

from vllm_attn_plugin.diffusion.rule import Rule
from vllm_attn_plugin.kernels.memo import unexpanded
from vllm_attn_plugin.kernels.transfer import to_device


class KeptKeys(NamedTuple):
    """The mask hides the same keys from all of a sample's rows, and adds nothing to the others."""

    flags: bytes | None  # bool [samples, keys]; None if it hides none


class DenseMask(NamedTuple):
    """The mask and the rule together, ready for SDPA. Both tensors broadcast over the scores."""

    mask: torch.Tensor  # True to keep, or a bias in the query's dtype; hides no row entirely
    blind: torch.Tensor | None  # the rows that see no key, if there are any


ALL_KEYS = KeptKeys(None)


def inspect_mask(mask: torch.Tensor, rule: Rule, heads: int, dtype: torch.dtype) -> KeptKeys | DenseMask:
    """A row sees the keys that both `rule` and `mask` allow. Waits for the device."""
    allowed, bias = _meaning(_as_4d(mask, rule, heads), is_2d=mask.dim() == 2)
    if bias is None and allowed.all():
        return ALL_KEYS
    if bias is None and allowed.shape[1:3] == (1, 1):
        return _kept(allowed[:, 0, 0], rule)
    dropped = ~allowed
    if (visible := _visible(rule, mask.device)) is not None:
        allowed, dropped = allowed & visible, dropped & visible
    if bias is not None:
        return _dense_bias(bias, allowed, dtype)
    dropped_keys = dropped.flatten(1, 2).any(1)
    if not (dropped_keys & allowed.flatten(1, 2).any(1)).any():
        return _kept(~dropped_keys, rule)
    blind = ~allowed.any(-1, keepdim=True)
    return DenseMask(allowed | blind, blind if blind.any() else None)


def _as_4d(mask: torch.Tensor, rule: Rule, heads: int) -> torch.Tensor:
    """The rank alone declares the layout: with equal sizes, a wrong guess would raise no error."""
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


def _meaning(mask: torch.Tensor, is_2d: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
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
    zero = mask == 0
    if (zero | ~allowed).all():
        return allowed, None
    if is_2d and (zero | (mask == 1)).all():
        if not zero.any():
            return allowed, None
        raise ValueError(
            "attn_mask is ambiguous: a floating mask is added to the scores, but this one is 2D and holds "
            "only 0 and 1, like a keep-mask. Pass mask.bool() to keep keys, or mask[:, None, None] to add it."
        )
    return allowed, mask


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


def _kept(keep: torch.Tensor, rule: Rule) -> KeptKeys:
    # A copy, as lending the mask's own memory to NumPy would stop us from watching it.
    flags = keep.expand(rule.samples, -1).to("cpu", copy=True).numpy()
    return ALL_KEYS if flags.all() else KeptKeys(flags.tobytes())


def _dense_bias(bias: torch.Tensor, allowed: torch.Tensor, dtype: torch.dtype) -> DenseMask:
    blind = ~allowed.any(-1, keepdim=True)
    bias = torch.where(allowed, bias.float(), -torch.inf).masked_fill_(blind, 0)
    # Softmax ignores a row's offset. Without it, the biases that matter survive a cast to half precision.
    bias -= bias.amax(-1, keepdim=True)
    return DenseMask(bias.to(dtype), blind if blind.any() else None)

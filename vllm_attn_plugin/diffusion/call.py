"""What vllm-omni's metadata asks for, as far as the host can tell without reading a tensor."""

from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata


class Call(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    causal: bool
    # These are `diffusion_attention`'s arguments.
    mask: torch.Tensor | None = None
    spans: list[list[tuple[int, int]]] | None = None
    query_ranges: list[tuple[int, int, int]] | None = None
    cu_seqlens: list[torch.Tensor] | None = None
    valid_keys: int | None = None
    # Whether the model vouches for one document and its padding, in the form that MindIE-SD's path takes.
    is_one_document: bool = False

    @classmethod
    def of(
        cls,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        causal: bool,
        metadata: AttentionMetadata | None,
    ) -> "Call":
        if metadata is None:
            return cls(query, key, value, causal)
        mask = (
            metadata.attn_mask if metadata.joint_attn_mask is None else _joined_mask(metadata, key.shape[1])
        )
        spans = metadata.full_attn_spans
        # A 4D mask holds the whole pattern, so it overrides the spans: HunyuanImage-3 updates only the mask.
        if spans is not None and mask is not None and mask.dim() == 4 and mask.shape[2] == query.shape[1]:
            spans, causal = None, False
        ranges = None
        if metadata.query_ranges and (causal or spans is not None or "cu_seqlens_q" in metadata.extra):
            ranges = [(each.local_start, each.local_end, each.global_start) for each in metadata.query_ranges]
        cu_seqlens, valid_keys, is_one_document = _packing(metadata, causal)
        if valid_keys == key.shape[1] or (is_one_document and mask is not None):  # the mask says the same
            valid_keys = None
        mask = None if mask is None else _per_key(mask, key)
        return cls(query, key, value, causal, mask, spans, ranges, cu_seqlens, valid_keys, is_one_document)

    @property
    def has_key_mask(self) -> bool:
        return self.mask is not None and self.mask.shape == self.key.shape[:2]

    @property
    def restrictions(self) -> list[str]:
        """The names of the arguments that hide keys."""
        return [
            name for name in ("cu_seqlens", "mask", "spans", "valid_keys") if getattr(self, name) is not None
        ]

    def arguments(self) -> dict[str, Any]:
        mask = self.mask
        if mask is not None and mask.dim() == 2 and mask.is_floating_point():
            # In vllm-omni a 2D mask keeps keys, whatever its dtype. Other values can only be a bias.
            mask = torch.where(is_keep_mask(mask), mask.log(), mask)
        return {
            "causal": self.causal,
            "mask": mask,
            "spans": self.spans,
            "query_ranges": self.query_ranges,
            "cu_seqlens": self.cu_seqlens,
            "valid_keys": self.valid_keys,
        }


def is_keep_mask(mask: torch.Tensor) -> torch.Tensor:
    return ((mask == 0) | (mask == 1)).all()


def _packing(metadata: AttentionMetadata, causal: bool) -> tuple[list[torch.Tensor] | None, int | None, bool]:
    """`cu_seqlens`, `valid_keys` and `is_one_document`. Lengths that the host knows are preferred."""
    extra, padding = metadata.extra, metadata.packed_padding
    cu_seqlens = [extra[name] for name in ("cu_seqlens_q", "cu_seqlens_k") if extra.get(name) is not None]
    if len(cu_seqlens) == 1:
        raise ValueError("Packed attention needs both cu_seqlens_q and cu_seqlens_k in the metadata's extra.")
    valid_keys = extra.get("valid_kv_length")
    if causal:
        lengths = cu_seqlens if padding is None else [padding.cu_seqlens_q, padding.cu_seqlens_k]
        return lengths or None, valid_keys, False
    if extra.get("npu_attn_varlen") and valid_keys is not None and valid_keys == extra.get("max_seqlen_k"):
        return None, valid_keys, True
    return (cu_seqlens or None, valid_keys, False) if padding is None else (None, padding.kv_length, False)


def _per_key(mask: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """`mask` as `[batch, keys]` if it only keeps or drops keys, or else unchanged.

    That is the one form which every stock backend accepts.
    """
    samples, key_len = key.shape[:2]
    if mask.dim() not in (2, 3, 4) or (mask.is_floating_point() and mask.dim() > 2):
        return mask
    fits = mask.shape[0] in (1, samples) and mask.shape[-1] == key_len
    if not fits or mask.numel() != mask.shape[0] * key_len or mask.shape == (samples, key_len):
        return mask
    return mask.flatten(1).expand(samples, key_len)


def _joined_mask(metadata: AttentionMetadata, key_len: int) -> torch.Tensor:
    """One `[batch, keys]` keep-mask over both the joint keys and the layer's own.

    AllGather-KV joins the keys but not their masks. Ulysses joins both, and masking twice is harmless.
    """
    joint, own = metadata.joint_attn_mask, metadata.attn_mask
    for mask in (joint, own):
        if mask is not None and (mask.dim() != 2 or mask.shape[1] > key_len):
            raise ValueError(
                f"With a joint_attn_mask, both masks must be [batch, keys], with at most {key_len} keys, "
                f"got {list(mask.shape)}."
            )
    joint_len, front = joint.shape[1], metadata.joint_strategy != "rear"
    own_len = key_len - joint_len
    keep = pad(joint != 0, (0, own_len) if front else (own_len, 0), value=True)
    if own is None:
        return keep
    if own.shape[1] == own_len:
        own = pad(own != 0, (joint_len, 0) if front else (0, joint_len), value=True)
    if own.shape[1] != key_len:
        raise ValueError(f"attn_mask must cover {own_len} or all {key_len} keys, got {list(own.shape)}.")
    return keep & (own != 0)

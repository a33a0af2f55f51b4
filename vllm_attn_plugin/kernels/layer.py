"""What a kernel is told about a layer: its fixed shape, and the numbers that shape its scores."""

from dataclasses import dataclass

import torch

from vllm_attn_plugin.visibility.features import Feature, Features

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)


@dataclass(frozen=True, eq=False)
class Scoring:
    scale: float
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [heads] on the layer's device, contiguous, in any float dtype
    alibi_slopes: torch.Tensor | None = None  # likewise
    k_scale: float = 1.0  # multiplies fp8 keys
    v_scale: float = 1.0
    # The same two as float32 scalars on the device. A captured graph follows these when weights reload.
    live_scales: tuple[torch.Tensor, torch.Tensor] | None = None

    def features(self, kv_dtype: torch.dtype) -> Features:
        used = {
            Feature.SOFTCAP: self.softcap is not None,
            Feature.SINKS: self.sinks is not None,
            Feature.ALIBI: self.alibi_slopes is not None,
            Feature.FP8: kv_dtype in FP8_DTYPES,
        }
        return frozenset(feature for feature, is_used in used.items() if is_used)


@dataclass(frozen=True)
class Layer:
    """Everything but the batch that decides which kernel runs, and how. Equal layers share a plan."""

    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    num_heads: int
    num_kv_heads: int
    head_size: int
    block_size: int | None  # None for packed keys
    features: Features = frozenset()  # of the scores; the batch brings the rule's

    @classmethod
    def of(cls, query: torch.Tensor, key: torch.Tensor, scoring: Scoring) -> "Layer":
        return cls(
            device=query.device,
            dtype=query.dtype,
            kv_dtype=key.dtype,
            num_heads=query.shape[-2],
            num_kv_heads=key.shape[-2],
            head_size=query.shape[-1],
            block_size=key.shape[1] if key.dim() == 4 else None,
            features=scoring.features(key.dtype),
        )

    def __str__(self) -> str:
        heads = f"{self.num_heads}/{self.num_kv_heads} heads of {self.head_size}"
        return f"{'paged' if self.paged else 'packed'} {dtype_name(self.dtype)} layers with {heads}"

    @property
    def paged(self) -> bool:
        return self.block_size is not None

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.num_heads // self.num_kv_heads


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

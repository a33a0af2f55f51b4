"""What a kernel is told about a layer: its fixed shape, and the numbers that shape its scores."""

from dataclasses import dataclass
from functools import cached_property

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
    # `k_scale` and `v_scale` as float32 scalars on the device, so a graph follows reloaded weights.
    device_scales: tuple[torch.Tensor, torch.Tensor] | None = None


@dataclass(frozen=True)
class LayerShape:
    """What a kernel needs to know of a layer before it has the tensors. Equal shapes share a lowering."""

    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    num_heads: int
    num_kv_heads: int
    head_size: int
    value_size: int
    block_size: int | None  # None for packed keys
    softcap: bool = False
    sinks: bool = False
    alibi: bool = False

    @classmethod
    def of(
        cls, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> "LayerShape":
        return cls(
            device=query.device,
            dtype=query.dtype,
            kv_dtype=key.dtype,
            num_heads=query.shape[-2],
            num_kv_heads=key.shape[-2],
            head_size=query.shape[-1],
            value_size=value.shape[-1],
            block_size=key.shape[1] if key.dim() == 4 else None,
            softcap=scoring.softcap is not None,
            sinks=scoring.sinks is not None,
            alibi=scoring.alibi_slopes is not None,
        )

    @cached_property
    def features(self) -> Features:
        """The features that the layer needs in every call. The batch adds those of the rule."""
        used = {
            Feature.SOFTCAP: self.softcap,
            Feature.SINKS: self.sinks,
            Feature.ALIBI: self.alibi,
            Feature.FP8: self.kv_dtype in FP8_DTYPES,
            Feature.VALUE_SIZE: self.value_size != self.head_size,
        }
        return frozenset(feature for feature, is_used in used.items() if is_used)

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

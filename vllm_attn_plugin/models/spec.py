"""`LayerSpec`: the one description of an attention layer, for both the reference and the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import torch

from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.features import Feature, Features
from vllm_attn_plugin.visibility.latent import LatentRule


class Direction(Enum):
    """Whether a row sees the keys after it. Each value lists the features that a kernel needs for that."""

    CAUSAL = (Feature.CAUSAL,)
    BIDIRECTIONAL = (Feature.BIDIRECTIONAL,)
    BY_STEP = (Feature.CAUSAL, Feature.BIDIRECTIONAL)  # each step has a causal flag
    BY_SEQUENCE = (Feature.CAUSAL, Feature.BIDIRECTIONAL, Feature.DEVICE_FLAGS)  # a flag per sequence

    # Hash by identity, which is faster: members are singletons, and each layer hashes its direction on every
    # step.
    __hash__ = object.__hash__


@dataclass(frozen=True)
class MaskRule:
    """The part of `Visibility` that a layer fixes. Each step brings the lengths, flags and spans."""

    direction: Direction = Direction.CAUSAL
    window: int | None = None
    spans: bool = False
    clamp_spans: bool = False
    longest_span: int = 0  # 0 where it is not known
    keeps_prompt: bool = False  # the prompt stays visible outside the window
    chunk: int | None = None  # a row sees only its own chunk of this size. vLLM makes each a sequence
    bidirectional_prompt: bool = False  # the prompt sees all of itself, and what is generated is causal

    @cached_property
    def features(self) -> Features:
        wide = self.window is not None and self.longest_span > self.window and not self.clamp_spans
        used = {
            Feature.WINDOW: self.window is not None,
            Feature.SPANS: self.spans,
            Feature.WIDE_SPANS: self.spans and wide,
            Feature.PREFIX: self.keeps_prompt,
        }
        return frozenset((*self.direction.value, *(feature for feature, is_used in used.items() if is_used)))


@dataclass(frozen=True)
class ScoreOptions:
    scale: float | None = None  # None where it is not known
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mask: MaskRule
    scores: ScoreOptions = ScoreOptions()
    num_heads: int
    num_kv_heads: int
    head_size: int
    value_size: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    cached: bool = True
    block_size: int | None = None  # None while the choice is left to the kernel
    # Set for a latent layer. Its sizes are those of a head before the up-projections are folded in.
    latent: LatentRule | None = None

    @classmethod
    def of(cls, shape: LayerShape, mask: MaskRule) -> "LayerSpec":
        """The spec of a layer that is known only by its tensors. Any soft cap is recorded as 1.0."""
        return cls(
            mask=mask,
            scores=ScoreOptions(None, 1.0 if shape.softcap else None, shape.sinks, shape.alibi),
            num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_size=shape.head_size,
            value_size=shape.value_size,
            dtype=shape.dtype,
            kv_dtype=shape.kv_dtype,
            cached=shape.paged,
            block_size=shape.block_size,
        )

    def with_fields(self, values: Mapping[str, Any]) -> "LayerSpec":
        """A copy with other values. A field of the mask or the scores is named as in `mask.window`."""
        spec = self
        for path, value in values.items():
            part, _, name = path.partition(".")
            spec = replace(spec, **{part: replace(getattr(spec, part), **{name: value}) if name else value})
        return spec

    @cached_property
    def features(self) -> Features:
        """The most that any step can ask of a kernel."""
        return self.mask.features | self._shape(torch.device("meta"), None).features

    def shape(self, kernel: Kernel, device: torch.device) -> LayerShape:
        """The layer's `LayerShape` on `kernel`, with that kernel's preferred block size if none is set."""
        return self._shape(device, (self.block_size or kernel.preferred_block_size) if self.cached else None)

    def _shape(self, device: torch.device, block_size: int | None) -> LayerShape:
        heads = (self.num_heads, self.num_kv_heads, self.head_size, self.value_size)
        options = (self.scores.softcap is not None, self.scores.sinks, self.scores.alibi)
        return LayerShape(device, self.dtype, self.kv_dtype, *heads, block_size, *options)

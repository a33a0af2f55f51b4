"""One attention call's shape, and random tensors for it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from vllm_attn_plugin.checks.shuffled_pages import ShuffledPages
from vllm_attn_plugin.cli.bench.contest import TimedCall
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.route import choose_route
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.rule import Visibility

DOMINANCE = 60.0


@dataclass(frozen=True)
class Shape:
    batch: tuple[Visibility, ...]
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    block_size: int = 64
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype | None = None  # if it is not `dtype`
    softcap: float | None = None
    query_gain: float = 1.0  # scores have this standard deviation
    dominant_key: int | None = None  # the position of a key whose scores are raised by `DOMINANCE`

    def with_rules(self, **changes: object) -> "Shape":
        return replace(self, batch=tuple(replace(rule, **changes) for rule in self.batch))  # type: ignore[arg-type]


def prompt(length: int, window: int | None = None, image_every: int | None = None) -> tuple[Visibility]:
    spans = [(start, start + 256) for start in range(128, length, image_every)] if image_every else []
    return (Visibility(length, length, window=window, spans=spans),)


def spread(count: int, least: int, most: int) -> list[int]:
    return np.random.default_rng(0).integers(least, most + 1, count).tolist()


ONE_IMAGE = Shape((Visibility(4231, 4231, spans=[(135, 4231)]),), kv_heads=32)
MANY_IMAGES = Shape(prompt(8192, image_every=512))


class Problem:
    """A paged cache with shuffled blocks, and the same keys packed for peers that need that."""

    def __init__(self, shape: Shape, kernel: Kernel, device: torch.device) -> None:
        self.shape, self.kernel, self.device = shape, kernel, device
        self.batch = HostBatch.of(shape.batch)
        table, slots, blocks = ShuffledPages.of(shape.batch, shape.block_size)
        self.block_table, self._slots = table.to(device), slots.to(device)
        random = torch.Generator(device).manual_seed(0)

        def normal(*size: int) -> torch.Tensor:
            return torch.randn(*size, shape.head_size, generator=random, device=device, dtype=shape.dtype)

        self.query = normal(self.batch.num_rows, shape.heads) * shape.query_gain
        self.key, self.value = (normal(blocks, shape.block_size, shape.kv_heads) for _ in "kv")
        self.scoring = Scoring(shape.head_size**-0.5, shape.softcap)
        if shape.dominant_key is not None:
            self.query[..., 0], self.key[..., 0] = 1, 0
            self.key.flatten(0, 1)[slots[shape.dominant_key], :, 0] = DOMINANCE / self.scoring.scale
        self.key, self.value = (
            cache.to(shape.cache_dtype or shape.dtype) for cache in (self.key, self.value)
        )

    @cached_property
    def packed(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and values without pages, in sequence order and in the query's dtype."""
        key, value = (
            cache.to(self.shape.dtype).flatten(0, 1)[self._slots] for cache in (self.key, self.value)
        )
        return key, value

    def plan(self, paged: bool = True) -> Lowering:
        shape = LayerShape.of(self.query, *((self.key, self.value) if paged else self.packed), self.scoring)
        batch = replace(self.batch)  # a copy without cached properties, so that their cost is timed
        route = choose_route(self.kernel, shape, batch.features, strict=True)
        return route.lower(batch, shape, self.block_table if paged else None)

    def ours(self, paged: bool = True) -> TimedCall:
        """The whole call that a layer makes, with the step's batch already lowered."""
        lowering, out = self.plan(paged), torch.empty_like(self.query)
        key, value = (self.key, self.value) if paged else self.packed

        def call() -> torch.Tensor:
            lowering.run(Operands(self.query, key, value, out, self.scoring))
            return out

        return call

    def like(self, shape: Shape) -> "Problem":
        return Problem(shape, self.kernel, self.device)

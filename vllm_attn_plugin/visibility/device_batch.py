"""A batch as an engine holds it: in device tensors, which it rewrites in place between replays of a graph."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from vllm_attn_plugin.visibility.batch import UNBOUNDED, HostBatch, Ints
from vllm_attn_plugin.visibility.features import Feature, Features


@dataclass(frozen=True, eq=False)
class DeviceBatch:
    """A batch whose tensors hold the true values. The host knows query lengths, but only bounds for keys."""

    query_lens: Ints
    query_starts: torch.Tensor  # int32 [sequences + 1]
    key_lens: torch.Tensor  # int32 [sequences]
    # Upper bounds on `key_lens`. Exact for a sequence that prefills a span, or if `bounds_are_exact`.
    key_bounds: Ints
    bounds_are_exact: bool = True
    most_keys: int = 0  # the engine's own bound, which also covers a graph's replays and a drafter's steps
    causal: bool | torch.Tensor = True  # for all sequences, or bool or int32 [sequences]
    window: int | None = None
    prefix: torch.Tensor | None = None  # int32 [sequences]
    spans: Ints = field(default_factory=lambda: np.zeros((0, 3), np.int64))  # as in `HostBatch`
    clamp_spans: bool = False
    # A graph will replay this launch with other query lengths, which add up to `num_rows` or less.
    query_lens_vary: bool = False

    @classmethod
    def of(cls, batch: HostBatch, device: torch.device) -> "DeviceBatch":
        """`batch`, whose sequences share a window and `clamp_spans`, as an engine would hold it."""

        def moved(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, dtype=torch.int32, device=device)

        is_mixed = batch.causal.any() and not batch.causal.all()
        return cls(
            batch.query_lens,
            moved(batch.query_starts),
            moved(batch.key_lens),
            batch.key_lens,
            causal=moved(batch.causal) if is_mixed else bool(batch.causal[0]),
            window=None if batch.window[0] == UNBOUNDED else int(batch.window[0]),
            prefix=moved(batch.prefix) if batch.prefix.any() else None,
            spans=batch.spans,
            clamp_spans=bool(batch.clamp_spans[0]),
        )

    def __len__(self) -> int:
        return len(self.query_lens)

    @cached_property
    def num_rows(self) -> int:
        return int(self.query_lens.sum())

    @cached_property
    def estimate(self) -> HostBatch:
        """The batch with `key_bounds` as its key lengths, for sizing and ordering work and placing spans."""
        return HostBatch.uniform(
            self.query_lens,
            self.key_bounds,
            causal=self.causal is not False,
            window=self.window,
            spans=self.spans,
            clamp_spans=self.clamp_spans,
        )

    @cached_property
    def features(self) -> Features:
        if self.window is not None or len(self.spans):
            features = self.estimate.features
        else:  # the commonest step, which need not read its arrays
            features = frozenset([Feature.BIDIRECTIONAL if self.causal is False else Feature.CAUSAL])
        if isinstance(self.causal, torch.Tensor):
            features |= {Feature.BIDIRECTIONAL, Feature.DEVICE_FLAGS}
        if self.window is not None and self.prefix is not None:
            features |= {Feature.PREFIX}
        return features

    def to_host(self) -> HostBatch:
        """The exact batch, on the host. Waits for the device if only the device knows a value."""
        read: dict = {}
        if isinstance(self.causal, torch.Tensor):
            read["causal"] = self.causal.cpu().numpy() != 0
        if self.prefix is not None:
            read["prefix"] = self.prefix.cpu().numpy().astype(np.int64)
        if not self.bounds_are_exact:
            read["key_lens"] = self.key_lens.cpu().numpy().astype(np.int64)
        return replace(self.estimate, **read) if read else self.estimate


Batch = HostBatch | DeviceBatch

"""What every kernel declares and provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch

from vllm_attn_plugin.kernels.cache import CacheWrite, store_rows
from vllm_attn_plugin.kernels.lowering import Lowering
from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES, LayerShape, dtype_name
from vllm_attn_plugin.visibility.device_batch import Batch
from vllm_attn_plugin.visibility.features import Feature, Features


class Kernel(ABC):
    """One way to compute attention.

    The declarations here drive selection, error text, vLLM's capability methods, the conformance
    suite and the support table. Importing a kernel's module must not import its vendor's package.
    """

    name: ClassVar[str]
    # The kernel that runs what this one does not support.
    fallback: ClassVar[str | None] = "torch"
    # The devices on which `auto` picks this kernel, if it is available and comes first.
    default_on: ClassVar[tuple[str, ...]] = ()
    dtypes: ClassVar[tuple[torch.dtype, ...]] = FLOAT_DTYPES
    # What it can never do, each with the reason. Limits that depend on the layer go in `unsupported`.
    lacks: ClassVar[Mapping[Feature, str]] = {}
    # The cache block size to ask an engine for, and the step between the sizes that suit the kernel.
    preferred_block_size: ClassVar[int] = 64
    block_size_step: ClassVar[int] = 16
    # Whether a graph captured on a uniform batch replays rightly after its `DeviceBatch` changes.
    replays_in_graphs: ClassVar[bool] = False
    # Whether a lowering follows any change of lengths on the device: see `DeviceBatch.query_lens_vary`.
    replays_any_lengths: ClassVar[bool] = False
    # Whether NaN in a key that no row sees stays out of the output. Vendors don't promise that.
    ignores_unseen_keys: ClassVar[bool] = False
    # Whether the kernel has limits that no `LayerShape` shows, and so implements `unsupported_tensors`.
    checks_tensors: ClassVar[bool] = False

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def unavailable(self, device: torch.device) -> str | None:
        """Why this kernel cannot run on `device` at all, or None if it can."""

    def unsupported(self, layer: LayerShape, features: Features) -> str | None:
        """Why this kernel cannot run `features` (the layer's and the batch's) on `layer`, or None."""
        if layer.dtype not in self.dtypes:
            return f"it takes {' and '.join(map(dtype_name, self.dtypes))}, not {dtype_name(layer.dtype)}"
        for feature, reason in self.lacks.items():
            if feature in features:
                return f"it lacks {feature.value}: {reason}"
        return None

    def unsupported_tensors(
        self, key: torch.Tensor, value: torch.Tensor, sinks: torch.Tensor | None, dtype: torch.dtype
    ) -> str | None:
        """Why this kernel cannot run these tensors with a query of `dtype`, or None."""
        return None

    @abstractmethod
    def lower(self, batch: Batch, layer: LayerShape, block_table: torch.Tensor | None) -> Lowering:
        """Do, once, all the work that layers with this batch and shape can share."""

    def write_cache(self, write: CacheWrite) -> None:
        key, value, key_cache, value_cache, slots, scoring = write
        store_rows(slots, (key, key_cache, scoring.k_scale), (value, value_cache, scoring.v_scale))

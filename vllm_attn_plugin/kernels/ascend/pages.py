"""A paged cache for the operators that take no strides, without copying it.

vllm-ascend lays each block's values between one block of keys and the next. Those keys are also every
second block of a contiguous cache that is twice as long, so doubling the block table reaches them.
"""

from dataclasses import dataclass, field

import torch

from vllm_attn_plugin.kernels.ascend.contract import has_dense_blocks
from vllm_attn_plugin.kernels.piecewise import block_rows
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.pieces import Pieces

# Both operators address a cache with 32 bits. flash-attn-npu's offsets are unsigned; ATB's may not be.
MAX_FLASH_ELEMENTS, MAX_ATB_ELEMENTS = 2**32 - 1, 2**31 - 1


def block_step(key: torch.Tensor, value: torch.Tensor, layer: LayerShape) -> int | None:
    """How many blocks apart these caches' blocks lie. None if no contiguous cache contains them."""
    most = MAX_FLASH_ELEMENTS if layer.softcap else MAX_ATB_ELEMENTS
    step, spare = divmod(key.stride(0), key[0].numel())
    is_regular = step and not spare and key.stride() == value.stride() and has_dense_blocks(key, value)
    return step if is_regular and step * key.numel() <= most else None


@dataclass(frozen=True, eq=False)
class Pages:
    """One call's rows of the block table."""

    table: torch.Tensor
    layer: LayerShape
    _by_step: dict[int, torch.Tensor] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, block_table: torch.Tensor, pieces: Pieces, layer: LayerShape) -> "Pages":
        """The table's rows for `pieces`, cut to the longest: a bias and a workspace grow with the width."""
        columns = -(-int(pieces.key_lens.max()) // (layer.block_size or 1))
        return cls(block_rows(block_table[:, :columns], pieces).contiguous(), layer)

    def contiguous(
        self, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Contiguous views that contain the keys and the values, and the table for them."""
        if (step := block_step(key, value, self.layer)) is None:
            raise RuntimeError(
                f"The ascend kernel cannot read a KV cache of shape {list(key.shape)} and strides "
                f"{list(key.stride())} inside a graph. Set cudagraph_mode to PIECEWISE."
            )
        if step == 1:
            return key, value, self.table
        if step not in self._by_step:
            self._by_step[step] = self.table * step
        shape, strides = ((len(key) - 1) * step + 1, *key.shape[1:]), (key[0].numel(), *key.stride()[1:])
        return key.as_strided(shape, strides), value.as_strided(shape, strides), self._by_step[step]

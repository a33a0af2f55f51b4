"""Decoding heads too large for the inference operator, on ATB's paged operator, with no copy of the cache."""

from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

from vllm_attn_plugin.kernels.ascend import contract
from vllm_attn_plugin.kernels.ascend.availability import has_paged_operator
from vllm_attn_plugin.kernels.ascend.pages import Pages
from vllm_attn_plugin.kernels.ascend.task import Launch, Task
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.batch import Ints

HEAD_SIZES = range(256 + 16, 576 + 1, 16)
BLOCK_SIZES = range(16, 128 + 1, 16)


def suits(layer: LayerShape) -> bool:
    return (
        layer.dtype in contract.HALF
        and layer.head_size in HEAD_SIZES
        and layer.block_size in BLOCK_SIZES
        and not layer.features
        and has_paged_operator(layer.device)
    )


class LargeHeadCall(NamedTuple):
    """`_npu_paged_attention`. Each row is a sequence, and sees all its keys."""

    pages: Pages
    lengths: dict[str, Any]

    @staticmethod
    def lengths_of(key_lens: Ints) -> dict[str, Any]:
        return {"context_lens": torch.from_numpy(key_lens.astype("int32"))}  # it reads them on the host

    def attend(self, operands: Operands) -> torch.Tensor:
        out = operands.out if operands.out.is_contiguous() else operands.out.new_empty(operands.out.shape)
        import_module("torch_npu")._npu_paged_attention(**self._arguments(operands), out=out)
        return out

    def capture(self, operands: Operands, launch: Launch) -> None:
        torch_npu, arguments = import_module("torch_npu"), self._arguments(operands) | {"out": operands.out}
        make_workspace = partial(torch_npu._npu_paged_attention_get_workspace, **arguments)
        launch(Task(torch_npu._npu_paged_attention, arguments, make_workspace))

    def _arguments(self, operands: Operands) -> dict[str, Any]:
        key, value, table = self.pages.contiguous(operands.key, operands.value)
        return self.lengths | {
            "query": operands.query.contiguous(),
            "key_cache": key,
            "value_cache": value,
            "block_table": table,
            "num_heads": operands.query.shape[1],
            "num_kv_heads": key.shape[2],
            "scale_value": operands.scoring.scale,
        }

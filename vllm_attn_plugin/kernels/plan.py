"""A batch, lowered once for the kernel that will run it in every layer."""

import torch

from vllm_attn_plugin.kernels.base import Kernel, Run
from vllm_attn_plugin.kernels.layer import Layer
from vllm_attn_plugin.kernels.selection import route
from vllm_attn_plugin.visibility.batch import Batch


class Plan:
    """`plan.run(query, key, value, out, scoring)` computes attention on `plan.kernel`.

    A plan trusts its caller: tensors must fit `layer`, and the query has one row per row of `batch`.
    """

    def __init__(
        self, batch: Batch, layer: Layer, block_table: torch.Tensor | None, kernel: Kernel, strict: bool
    ) -> None:
        self.kernel = route(kernel, layer, layer.features | batch.features, strict)
        self.run: Run = self.kernel.lower(batch, layer, block_table) if batch.num_rows else _no_rows


def _no_rows(*arguments: object) -> None:
    """Spares every kernel the empty batch."""

"""float32 linear layers through oneDNN."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap


def _gemm(
    stock: Callable[..., Tensor], layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if x.dtype != torch.float32 or x.dim() < 2 or x.numel() == 0:
        return stock(layer, x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _edit(utils: ModuleType) -> None:
    if torch.backends.mkldnn.is_available():
        wrap(utils, "default_unquantized_gemm", _gemm, ["x", "weight", "bias"])


PATCH = Patch(
    "cpu_linear",
    purpose="float32 linear layers run on oneDNN",
    reason="torch would use MKL, which is slower on the few rows of a decode",
    scope="The CPU platform",
    exit="Once vLLM's PyPI wheel has CPU kernels",
    edits={"vllm.model_executor.layers.utils": _edit},
    skippable=False,
)

"""float32 linear layers through oneDNN. torch would use MKL, which is slower on the few rows of a decode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import utils

from vllm_attn_plugin.patches.wrapping import wrap

# oneDNN repacks its second operand on every call. Up to this many rows, that had better be the input.
FEW_ROWS = 24


def install() -> None:
    if torch.backends.mkldnn.is_available():
        wrap(utils, "default_unquantized_gemm", _gemm, ["x", "weight", "bias"])


def _gemm(
    stock: Callable[..., Tensor], layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if x.dtype != torch.float32 or x.dim() < 2 or x.numel() == 0:
        return stock(layer, x, weight, bias)
    product = torch.ops.mkldnn._linear_pointwise
    if x.dim() == 2 and len(x) <= FEW_ROWS and bias is None:
        return product(weight, x, None, "none", [], "").T.contiguous()
    return product(x, weight, bias, "none", [], "")

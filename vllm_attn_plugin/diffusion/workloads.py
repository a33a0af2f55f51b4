"""The diffusion comparisons that `vllm-attn bench` times. Each lists ours first, then its peer."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from vllm_attn_plugin.diffusion.attention import diffusion_attention
from vllm_attn_plugin.kernels.selection import resolve
from vllm_attn_plugin.visibility.reference import dense_mask
from vllm_attn_plugin.visibility.rule import Visibility

Contenders = dict[str, Callable[[], torch.Tensor]]

HEAD_SIZE = 128
TEXT_TOKENS = 135


def spans(
    device: torch.device,
    kernel: str,
    *,
    tokens: int = 4231,
    heads: int = 32,
    dtype: torch.dtype = torch.bfloat16,
) -> Contenders:
    """One layer of a prompt and its image, against SDPA with the same rule as a ready-made mask."""
    attend, tensors = _inputs(device, kernel, tokens, heads, dtype)
    image = [(TEXT_TOKENS, tokens)]
    mask = dense_mask(Visibility(tokens, tokens, spans=image), device)[None, None]
    by_head = [tensor.transpose(1, 2) for tensor in tensors]
    return {
        "spans": lambda: attend(spans=[image]),
        "dense-mask SDPA": lambda: scaled_dot_product_attention(*by_head, mask).transpose(1, 2),
    }


def all_true_mask(
    device: torch.device,
    kernel: str,
    *,
    tokens: int = 4096,
    heads: int = 32,
    dtype: torch.dtype = torch.bfloat16,
    layers: int = 32,
) -> Contenders:
    """A model's layers under a 4D mask that hides nothing, against the same layers with no mask.

    As in vllm-omni, they run in inference mode. Each call makes a new mask, so it pays for an inspection.
    """
    attend, _ = _inputs(device, kernel, tokens, heads, dtype)

    @torch.inference_mode()
    def forward(masked: bool) -> torch.Tensor:
        mask = torch.ones(1, 1, tokens, tokens, dtype=torch.bool, device=device) if masked else None
        for _ in range(layers):
            out = attend(mask=mask)
        return out

    return {"all-True 4D mask": partial(forward, True), "no mask": partial(forward, False)}


def _inputs(
    device: torch.device, kernel: str, tokens: int, heads: int, dtype: torch.dtype
) -> tuple[Callable[..., torch.Tensor], list[torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    tensors = list(torch.randn(3, 1, tokens, heads, HEAD_SIZE, generator=generator).to(device, dtype))
    chosen = resolve(kernel, device, strict=True)
    return partial(diffusion_attention, *tensors, kernel=chosen, scale=HEAD_SIZE**-0.5, strict=True), tensors

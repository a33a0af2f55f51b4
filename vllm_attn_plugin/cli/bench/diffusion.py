"""Workloads for the part of the diffusion adapter that needs no vllm-omni."""

from collections.abc import Callable
from functools import partial

import torch

from vllm_attn_plugin.cli.bench import peers
from vllm_attn_plugin.cli.bench.contest import Contest, Peer, Workload
from vllm_attn_plugin.cli.bench.problem import ONE_IMAGE, Problem, Shape, prompt
from vllm_attn_plugin.diffusion.attention import diffusion_attention
from vllm_attn_plugin.kernels.base import Kernel

LAYERS = 32


def _layer(problem: Problem) -> Callable[..., torch.Tensor]:
    tensors = (tensor[None] for tensor in (problem.query, *problem.packed))
    return partial(
        diffusion_attention, *tensors, kernel=problem.kernel, scale=problem.scoring.scale, strict=True
    )


def _spans(kernel: Kernel, device: torch.device) -> Contest:
    problem = Problem(ONE_IMAGE, kernel, device)
    layer, spans = _layer(problem), [ONE_IMAGE.batch[0].spans]
    return Contest(
        lambda: layer(spans=spans)[0], [Peer("dense-mask SDPA", partial(peers.dense_mask_sdpa, problem))]
    )


def _all_true_mask(kernel: Kernel, device: torch.device) -> Contest:
    layer = _layer(Problem(Shape(prompt(4096), kv_heads=32), kernel, device))

    @torch.inference_mode()  # as in vllm-omni
    def forward(masked: bool) -> torch.Tensor:
        """Each pass makes a new mask, so it pays for one inspection."""
        mask = torch.ones(1, 1, 4096, 4096, dtype=torch.bool, device=device) if masked else None
        for _ in range(LAYERS):
            out = layer(mask=mask)
        return out

    return Contest(partial(forward, True), [Peer("no mask", lambda: partial(forward, False))])


WORKLOADS = (Workload("diffusion-spans", _spans), Workload("diffusion-all-true", _all_true_mask))

"""Workloads for the part of the diffusion adapter that needs no vllm-omni."""

from collections.abc import Callable
from functools import partial

import torch

from vllm_attn_plugin.cli.bench import peers
from vllm_attn_plugin.cli.bench.contest import Contest, Peer, Workload
from vllm_attn_plugin.cli.bench.problem import ONE_IMAGE, Problem, Shape, prompt
from vllm_attn_plugin.diffusion.attention import diffusion_attention
from vllm_attn_plugin.diffusion.shared import SharedState
from vllm_attn_plugin.kernels.base import Kernel

LAYERS = 32


def _layers(problem: Problem, count: int) -> list[Callable[..., torch.Tensor]]:
    shared, tensors = (
        SharedState(problem.kernel, strict=True),
        [each[None] for each in (problem.query, *problem.packed)],
    )
    return [
        partial(diffusion_attention, shared.new_layer(problem.scoring.scale), *tensors) for _ in range(count)
    ]


def _spans(kernel: Kernel, device: torch.device) -> Contest:
    problem = Problem(ONE_IMAGE, kernel, device)
    (layer,), spans = _layers(problem, 1), [ONE_IMAGE.batch[0].spans]
    return Contest(
        lambda: layer(spans=spans)[0], [Peer("dense-mask SDPA", partial(peers.dense_mask_sdpa, problem))]
    )


def _all_true_mask(kernel: Kernel, device: torch.device) -> Contest:
    layers = _layers(Problem(Shape(prompt(4096), kv_heads=32), kernel, device), LAYERS)

    @torch.inference_mode()  # as in vllm-omni
    def forward(masked: bool) -> torch.Tensor:
        """Run every layer once. That is one step, so the mask is inspected once."""
        mask = torch.ones(1, 1, 4096, 4096, dtype=torch.bool, device=device) if masked else None
        for layer in layers:
            out = layer(mask=mask)
        return out

    return Contest(partial(forward, True), [Peer("no mask", lambda: partial(forward, False))])


WORKLOADS = (Workload("diffusion-spans", _spans), Workload("diffusion-all-true", _all_true_mask))

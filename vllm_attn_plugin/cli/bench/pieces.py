"""What cutting a batch into pieces costs, copies included, on torch's FlashAttention."""

from functools import partial

import torch

from vllm_attn_plugin.cli.bench import peers
from vllm_attn_plugin.cli.bench.contest import Contest, Peer, TimedCall, Workload
from vllm_attn_plugin.cli.bench.problem import MANY_IMAGES, ONE_IMAGE, Problem, Shape
from vllm_attn_plugin.kernels import flash_pieces
from vllm_attn_plugin.kernels.base import Kernel


def _plain_call(problem: Problem, causal: bool) -> TimedCall:
    length = len(problem.query)
    starts = torch.tensor([0, length], dtype=torch.int32, device=problem.device)
    arguments = (problem.query, *problem.packed, starts, starts, length, length, 0.0, causal, False)
    return lambda: torch.ops.aten._flash_attention_forward(*arguments)[0]


def _contest(shape: Shape, causal: bool, kernel: Kernel, device: torch.device) -> Contest:
    if cause := flash_pieces.KERNEL.unavailable(device):
        raise RuntimeError(cause)
    problem = Problem(shape, flash_pieces.KERNEL, device)
    against = [
        Peer(f"one {'causal' if causal else 'unmasked'} call", partial(_plain_call, problem, causal), False),
        Peer("dense-mask SDPA", partial(peers.dense_mask_sdpa, problem)),
    ]
    return Contest(problem.ours(paged=False), against, partial(problem.plan, paged=False))


WORKLOADS = (
    Workload("pieces-one-image", partial(_contest, ONE_IMAGE, False), "nvidia"),
    Workload("pieces-many-images", partial(_contest, MANY_IMAGES, True), "nvidia"),
)

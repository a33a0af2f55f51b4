"""What the public `Plan` and `attention()` cost the host, beyond the kernel's own launch."""

from functools import partial

import torch

from vllm_attn_plugin.cli.bench.contest import Contest, Peer, Workload
from vllm_attn_plugin.cli.bench.problem import Problem, Shape, prompt
from vllm_attn_plugin.kernels.api import Plan, attention
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.visibility.rule import Visibility


def _repeat_run(kernel: Kernel, device: torch.device) -> Contest:
    problem = Problem(Shape(prompt(1), heads=2, kv_heads=1), kernel, device)
    plan = Plan(problem.shape.batch, block_table=problem.block_table, kernel=kernel.name, strict=True)
    run = partial(plan.run, problem.query, problem.key, problem.value, out=torch.empty_like(problem.query))
    return Contest(run, [Peer("the launch alone", problem.ours)])


def _one_shot(kernel: Kernel, device: torch.device) -> Contest:
    problem = Problem(Shape((Visibility(1, 1024),) * 8), kernel, device)
    arguments = (problem.query, problem.key, problem.value, problem.shape.batch)
    call = partial(attention, *arguments, block_table=problem.block_table, kernel=kernel.name, strict=True)
    return Contest(call, [Peer("the launch alone", problem.ours)])


WORKLOADS = (
    Workload("plan-run", _repeat_run, "any", host_time=True),
    Workload("one-shot", _one_shot, host_time=True),
)

"""The CPU runner gets our torch operators, and a way to ask how much memory is free."""

from types import ModuleType
from typing import Any

import psutil

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import replace
from vllm_attn_plugin.platforms.cpu import runner_ops, sampler_ops


def _edit_operators(module: ModuleType) -> None:
    for operator in (*runner_ops.OPERATORS, *sampler_ops.OPERATORS):
        replace(module, operator)


def _memory_info(device_index: Any = None, /) -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.available, memory.total


def _edit_torch(accelerator: ModuleType) -> None:
    vars(accelerator)["get_memory_info"] = _memory_info  # Gemma 4 sizes its image batches by it


PATCH = Patch(
    "cpu_runner",
    purpose="The CPU runner's bookkeeping and sampling run in torch",
    reason="vLLM's PyPI wheel lacks the runner's C++ operators, and torch cannot report free memory without "
    "an accelerator",
    scope="The CPU platform",
    exit="Once vLLM's PyPI wheel has CPU kernels",
    edits={"vllm._cpu_ops": _edit_operators, "torch.accelerator": _edit_torch},
    skippable=False,
)

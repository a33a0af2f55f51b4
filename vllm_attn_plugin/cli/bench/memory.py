"""Whether the memory of one call grows with the length of a sequence, and not with its square."""

import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_attn_plugin.cli.bench.problem import Problem, Shape
from vllm_attn_plugin.cli.output import Report, one_line, table
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.visibility.rule import Visibility

MOST_GROWTH = 12  # at ten times the length
LENGTH, LENGTH_ON_A_CPU = 13_000, 1_300


def _bidirectional(head_size: int) -> Callable[[int], Shape]:
    return lambda length: Shape((Visibility(length, length, causal=False),), 1, 1, head_size)


def _many_spans(length: int) -> Shape:
    spans = [(start + 10, start + 26) for start in range(0, length, 26)]
    return Shape((Visibility(length, length, spans=spans),), 1, 1, 128, block_size=16)


SHAPES = {
    "bidirectional, heads of 192": _bidirectional(192),
    "bidirectional, heads of 512": _bidirectional(512),
    "a span in every 26 tokens, blocks of 16": _many_spans,
}


@dataclass
class Growth:
    batch: str
    mib: tuple[float, float] | None = None
    ratio: float | None = None
    skipped: str | None = None


class PeakBytes(TorchDispatchMode):
    """Tracks the most bytes that new tensors hold at once.

    Intel's attention operator is not run, since what it allocates inside could not be seen anyway.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if operator.namespace == "_vllm_fa2_C":
            return [args[3]] * 2  # its output, and a place for the LSE
        result = operator(*args, **(kwargs or {}))
        given = {id(each.untyped_storage()) for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if id(storage) not in given:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_mib(problem: Problem) -> float:
    """The peak MiB needed to lower the batch and run one layer, beyond that layer's inputs and output."""
    out = torch.empty_like(problem.query)
    with PeakBytes() as memory:
        problem.plan().run(Operands(problem.query, problem.key, problem.value, out, problem.scoring))
    return memory.peak / 2**20


def report(kernel: Kernel, device: torch.device) -> Report:
    length = LENGTH_ON_A_CPU if device.type == "cpu" and kernel.name != "xpu" else LENGTH
    results, rows = [], [("batch", f"{length:,} tokens, MiB", f"{10 * length:,} tokens, MiB", "growth")]
    for name, shape in SHAPES.items():
        try:
            short, long = (peak_mib(Problem(shape(size), kernel, device)) for size in (length, 10 * length))
        except RuntimeError as error:  # such as a kernel that would fall back
            results.append(Growth(name, skipped=one_line(error)))
            rows.append((name, "", "", f"skipped: {one_line(error)}"))
        else:
            results.append(Growth(name, (short, long), long / short))
            rows.append((name, f"{short:.1f}", f"{long:.1f}", f"{long / short:.1f}x"))
    ratios = [result.ratio for result in results if result.ratio is not None]
    data = {"kernel": kernel.name, "tokens": [length, 10 * length], "results": list(map(asdict, results))}
    text = f"Memory of one call on the {kernel.name} kernel. It may grow {MOST_GROWTH}x.\n\n{table(rows)}"
    return Report(data, text, ok=bool(ratios) and max(ratios) <= MOST_GROWTH)

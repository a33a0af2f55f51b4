"""Runs the conformance cases, and cuts a failure down to its smallest form."""

import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from typing import NamedTuple

import torch

from vllm_attn_plugin.checks.case import Case, check
from vllm_attn_plugin.checks.catalogue import CASES
from vllm_attn_plugin.checks.trial import Trial
from vllm_attn_plugin.cli.output import one_line, progress
from vllm_attn_plugin.kernels.base import Kernel

PROGRESS_SECONDS = 5
# A quick sweep leaves out cases with more multiply-adds than this. Their reference takes too long.
QUICK_SIZE = 5e8


class Failure(NamedTuple):
    kernel: Kernel
    dtype: torch.dtype
    case: Case
    fault: str


@dataclass
class Sweep:
    # By topic and kernel: how many cases were "passed", "failed", "refused" or "not run".
    counts: dict[str, dict[str, Counter]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(Counter))
    )
    failures: list[Failure] = field(default_factory=list)


def sweep(
    kernels: list[Kernel], dtypes: list[torch.dtype], device: torch.device, seconds: float | None
) -> Sweep:
    """Cases that a time limit cuts off are counted as not run."""
    result, started = Sweep(), time.monotonic()
    runs = [(case, kernel, dtype) for case in _in_order(device) for dtype in dtypes for kernel in kernels]
    announced = started
    for number, (case, kernel, dtype) in enumerate(runs):
        if (now := time.monotonic()) > announced + PROGRESS_SECONDS:
            progress(f"[{number}/{len(runs)}] {case.topic} on {kernel.name}")
            announced = now
        if case.refusal(kernel, dtype, device):
            outcome = "refused"
        elif seconds is not None and (now > started + seconds or case.size > QUICK_SIZE):
            outcome = "not run"
        elif fault := _fault(case, kernel, dtype, device):
            outcome = "failed"
            result.failures.append(Failure(kernel, dtype, case, fault))
        else:
            outcome = "passed"
        result.counts[case.topic][kernel.name][outcome] += 1
    return result


def smallest(failures: list[Failure], device: torch.device) -> Failure:
    """The smallest failing case, cut to one sequence if one fails alone, with its wrong keys named."""
    kernel, dtype, case, fault = min(failures, key=lambda failure: failure.case.size)
    for part in sorted((replace(case, batch=(rule,)) for rule in case.batch), key=lambda part: part.size):
        if own_fault := _fault(part, kernel, dtype, device):
            case, fault = part, own_fault
            break
    with suppress(Exception):  # the fault may be that it raises
        trial = _trial(case, kernel, dtype, device)
        fault = trial.wrong_write() or trial.wrong_keys(kernel) or fault
    return Failure(kernel, dtype, case, fault)


def _fault(case: Case, kernel: Kernel, dtype: torch.dtype, device: torch.device) -> str | None:
    try:
        return check(case, kernel, dtype, device) or _trial(case, kernel, dtype, device).wrong_write()
    except Exception as error:  # a vendor's operator may raise anything
        return f"it raised {one_line(error)}"


def _trial(case: Case, kernel: Kernel, dtype: torch.dtype, device: torch.device) -> Trial:
    return Trial(case, case.layer(dtype, device), kernel, None)


def _in_order(device: torch.device) -> list[Case]:
    """Every topic has its turn before any has a second. Cases that need no new compilation come along."""
    by_topic, by_layer = defaultdict(list), defaultdict(list)
    for case in sorted(CASES, key=lambda case: case.size):
        by_topic[case.topic].append(case)
    for case in filter(None, chain.from_iterable(zip_longest(*by_topic.values()))):
        by_layer[case.layer(torch.float16, device), case.layout].append(case)
    return list(chain.from_iterable(by_layer.values()))

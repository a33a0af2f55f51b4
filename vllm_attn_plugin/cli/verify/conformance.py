"""Runs the conformance cases, and cuts a failure down to its smallest form."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, product, zip_longest
from math import inf
from typing import NamedTuple

import torch

from vllm_attn_plugin.checks.case import Case, check
from vllm_attn_plugin.checks.catalogue import CASES, LIMIT_CASES
from vllm_attn_plugin.checks.kernel_check import KernelCheck
from vllm_attn_plugin.checks.latent_cases import LATENT_CASES, LatentCase
from vllm_attn_plugin.checks.layer_cases import LayerCase
from vllm_attn_plugin.cli.output import one_line, progress
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.latent.kernels import LATENT_KERNELS, latent_kernel
from vllm_attn_plugin.kernels.liveness import require_live
from vllm_attn_plugin.kernels.shape import dtype_name

PROGRESS_SECONDS = 5
LATENT = "latent attention"


class CaseResult(NamedTuple):
    kernel: Kernel
    dtype: torch.dtype
    case: Case
    verdict: str  # "passed", "failed", "not run", or "refused" if the kernel does not support the case
    fault: str | None = None


@dataclass
class Sweep:
    # By topic and kernel: how many cases had each verdict.
    counts: dict[str, dict[str, Counter]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(Counter))
    )
    failures: list[CaseResult] = field(default_factory=list)
    latent_failures: list[dict[str, str]] = field(default_factory=list)


def topics() -> list[str]:
    return [*dict.fromkeys(case.topic for case in (*CASES, *LIMIT_CASES)), LATENT]


def sweep(
    kernels: list[Kernel], dtypes: list[torch.dtype], device: torch.device, seconds: float | None
) -> Sweep:
    result, end = Sweep(), time.monotonic() + (seconds or inf)
    for outcome in outcomes(kernels, dtypes, device, seconds):
        result.counts[outcome.case.topic][outcome.kernel.name][outcome.verdict] += 1
        if outcome.fault:
            result.failures.append(outcome)
    for kernel, dtype, case in product(kernels, dtypes, LATENT_CASES):
        verdict, counts = "not run", result.counts[LATENT][kernel.name]
        is_interpreted = (kernel.name, device.type, dtype) == ("triton", "cpu", torch.bfloat16)
        if kernel.name not in LATENT_KERNELS or is_interpreted:
            verdict = "refused"
        elif time.monotonic() <= end:
            with suppress(torch.OutOfMemoryError):
                verdict = "failed" if (fault := _latent_fault(case, kernel, dtype, device)) else "passed"
                named = {"kernel": kernel.name, "dtype": dtype_name(dtype), "case": case.name}
                result.latent_failures += [named | {"fault": fault}] if fault else []
        counts[verdict] += 1
    return result


def _latent_fault(case: LatentCase, kernel: Kernel, dtype: torch.dtype, device: torch.device) -> str | None:
    try:
        return case.fault(latent_kernel(kernel.name), dtype, device)
    except Exception as error:  # a compiler may raise anything
        require_live(device, error)
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return f"it raised {one_line(error)}"


def outcomes(
    kernels: list[Kernel], dtypes: list[torch.dtype], device: torch.device, seconds: float | None
) -> Iterator[CaseResult]:
    runs = [(kernel, dtype, case) for case in _in_order(device) for dtype in dtypes for kernel in kernels]
    started = announced = time.monotonic()
    for number, (kernel, dtype, case) in enumerate(runs):
        if (now := time.monotonic()) > announced + PROGRESS_SECONDS:
            progress(f"[{number}/{len(runs)}] {case.topic} on {kernel.name}")
            announced = now
        verdict, fault = "not run", None
        if case.unsupported(kernel, dtype, device):
            verdict = "refused"
        elif seconds is None or now <= started + seconds:
            with suppress(torch.OutOfMemoryError):
                fault = _fault(case, kernel, dtype, device)
                verdict = "failed" if fault else "passed"
        yield CaseResult(kernel, dtype, case, verdict, fault)


def smallest(failures: list[CaseResult], device: torch.device) -> CaseResult:
    """The smallest failing case, cut to one sequence if one fails alone, with its wrong keys named."""
    kernel, dtype, case, _, fault = min(failures, key=lambda failure: failure.case.size)
    parts = (replace(case, batch=(rule,)) for rule in dict.fromkeys(case.batch))
    with suppress(Exception):  # the fault may be that the kernel raises
        for part in sorted(parts, key=lambda part: part.size):
            if own_fault := _fault(part, kernel, dtype, device):
                case, fault = part, own_fault
                break
        kernel_check = _kernel_check(case, kernel, dtype, device)
        fault = kernel_check.wrong_write() or kernel_check.wrong_result(kernel) or fault
    return CaseResult(kernel, dtype, case, "failed", fault)


def _fault(case: Case, kernel: Kernel, dtype: torch.dtype, device: torch.device) -> str | None:
    try:
        kernel_check = _kernel_check(case, kernel, dtype, device)
        if case.sampled:
            return kernel_check.wrong_write() or kernel_check.wrong_result(kernel)
        return check(case, kernel, dtype, device) or kernel_check.wrong_write()
    except Exception as error:  # a vendor's operator may raise anything
        require_live(device, error)
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return f"it raised {one_line(error)}"


def _kernel_check(case: Case, kernel: Kernel, dtype: torch.dtype, device: torch.device) -> KernelCheck:
    batch = LayerCase(case.topic, case.batch, case.large_scores, case.blocks)
    return KernelCheck(batch, case.layer(dtype, device), case.scoring(device), kernel)


def _in_order(device: torch.device) -> list[Case]:
    """The cases, ordered so that a time limit cuts off as few topics as possible.

    Topics take turns, smallest case first. Cases that need no new compilation then move up beside the first
    case that compiles for them.
    """
    by_topic, by_layer = defaultdict(list), defaultdict(list)
    for case in sorted((*CASES, *LIMIT_CASES), key=lambda case: case.size):
        by_topic[case.topic].append(case)
    for case in filter(None, chain.from_iterable(zip_longest(*by_topic.values()))):
        by_layer[case.layer(torch.float16, device), case.layout].append(case)
    return list(chain.from_iterable(by_layer.values()))

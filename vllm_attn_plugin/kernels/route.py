"""Which kernel runs: the one asked for, or the first of its fallbacks that can."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache, cached_property
from importlib import import_module
from typing import NamedTuple

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.lowering import Lowering, NoKeys
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.device_batch import Batch
from vllm_attn_plugin.visibility.features import Features

# vLLM gives its level, format and handlers only to loggers under its own name.
logger = logging.getLogger("vllm.attn_plugin")


class FallbackError(RuntimeError):
    """Strict mode met something that would otherwise have run on another kernel."""


class Cause(StrEnum):
    """Why a layer does not run on the kernel that was asked for."""

    UNAVAILABLE = "unavailable"
    UNSUPPORTED = "unsupported"
    SELF_CHECK = "self_check"


class RuledOut(NamedTuple):
    """A check's finding against a kernel, which rules the kernel out for this shape at any block size."""

    kernel: Kernel
    shape: LayerShape
    text: str
    cause: Cause = Cause.SELF_CHECK

    def applies_to(self, kernel: Kernel, shape: LayerShape) -> bool:
        alike = replace(shape, device=self.shape.device, block_size=self.shape.block_size) == self.shape
        return kernel is self.kernel and alike and shape.paged == self.shape.paged


@dataclass(frozen=True)
class Route:
    """The kernel that really runs a layer after fallbacks, and why. `choose_route` makes it."""

    asked: Kernel
    kernel: Kernel  # supports all of `features`. A step that needs fewer of them may still run on `asked`
    reason: str | None  # why `kernel` is not `asked`
    shape: LayerShape
    features: Features
    strict: bool
    faults: tuple[RuledOut, ...]

    def lower(self, batch: Batch, shape: LayerShape, block_table: torch.Tensor | None) -> Lowering:
        """One step's work, on the first kernel that can run what this batch needs."""
        kernel, features = self.kernel, shape.features | batch.features
        if (shape, features) != (self.shape, self.features):
            kernel = choose_route(self.asked, shape, features, self.strict, self.faults).kernel
        return kernel.lower(batch, shape, block_table) if batch.num_rows else NoKeys()

    @property
    def failed(self) -> bool:
        """Whether the self-check found any kernel on this route wrong."""
        causes = {fault.cause for fault in self.faults if fault.applies_to(fault.kernel, self.shape)}
        return Cause.SELF_CHECK in causes

    @property
    def cause(self) -> Cause | None:
        if self.kernel is self.asked:
            return None
        causes = (fault.cause for fault in self.faults if fault.applies_to(self.asked, self.shape))
        return next(causes, Cause.UNSUPPORTED)

    @cached_property
    def cache_writer(self) -> Kernel:
        """The kernel that writes the cache. Any kernel can, so it is `asked` unless that is ruled out."""
        candidates = _candidates(self.asked, self.shape.device)
        return next(each for each in candidates if not _fault(each, self.shape, self.faults))


def choose_route(
    asked: Kernel, shape: LayerShape, features: Features, strict: bool, faults: tuple[RuledOut, ...] = ()
) -> Route:
    """The route to `asked` if it can run `features` on `shape`, or else to the first fallback that can."""
    problems: list[str] = []
    for kernel in _candidates(asked, shape.device):
        fault = _fault(kernel, shape, faults)
        if (limit := fault or kernel.unsupported(shape, features)) is None:
            if reason := " ".join(problems):
                report_fallback(reason, kernel.name, strict)
            return Route(asked, kernel, reason or None, shape, features, strict, faults)
        if fault or kernel is asked:  # a fallback's limits would only distract
            problems.append(f"The {kernel.name} kernel cannot run this attention: {limit}.")
    raise RuntimeError(
        f"{' '.join(problems)} No kernel is left. Report this with the output of `vllm-attn verify`."
    )


def _fault(kernel: Kernel, shape: LayerShape, faults: tuple[RuledOut, ...]) -> str | None:
    return next((fault.text for fault in faults if fault.applies_to(kernel, shape)), None)


def _candidates(asked: Kernel, device: torch.device) -> Iterator[Kernel]:
    yield asked
    yield from fallbacks(asked, device)


def fallbacks(kernel: Kernel, device: torch.device) -> Iterator[Kernel]:
    """The kernels behind `kernel` that are available on `device`, in order."""
    while kernel.fallback is not None:
        kernel = get_kernel(kernel.fallback)
        if kernel.unavailable(device) is None:
            yield kernel


@cache
def get_kernel(name: str) -> Kernel:
    return import_module(f"vllm_attn_plugin.kernels.{name}.kernel").KERNEL


def default_kernel(device: torch.device) -> Kernel:
    """What `auto` means on `device`."""
    for kernel in map(get_kernel, settings.KERNEL_NAMES):
        if device.type in kernel.default_on and kernel.unavailable(device) is None:
            return kernel
    return get_kernel("torch")


def resolve(name: str, device: torch.device, strict: bool) -> Kernel:
    """The kernel that a setting names, or the default if that is `auto` or cannot run on `device`."""
    if name == settings.AUTO:
        return default_kernel(device)
    kernel = get_kernel(name)
    if (cause := kernel.unavailable(device)) is None:
        return kernel
    report_fallback(f"The {name} kernel is unavailable: {cause}", settings.AUTO, strict)
    return default_kernel(device)


def conflict(rival: str) -> ValueError:
    """The error for an engine's own setting that asks for something other than our variable does."""
    variable = f"{settings.BACKEND_VARIABLE}={settings.backend()}"
    return ValueError(f"{variable} conflicts with {rival}. Remove one of them.")


def report_unavailable(name: str, source: str, cause: str, strict: bool) -> None:
    problem = f"{source} asks for the {name} kernel, which is unavailable: {cause}"
    report_fallback(problem, settings.AUTO, strict)


def report_fallback(problem: str, instead: str, strict: bool) -> None:
    """Raise in strict mode, and otherwise warn, once for each problem."""
    problem = problem.rstrip(".")
    if strict:
        raise FallbackError(
            f"{problem}. Strict mode forbids falling back to {instead}: select it explicitly, "
            f"or unset {settings.STRICT_VARIABLE}."
        )
    warn_once(f"{problem}. Falling back to {instead}.")


@cache
def warn_once(message: str) -> None:
    logger.warning(message)

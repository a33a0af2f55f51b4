"""Which kernel runs: the one asked for, or the first of its fallbacks that can."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import import_module

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.layer import Layer
from vllm_attn_plugin.visibility.features import Features

logger = logging.getLogger("vllm_attn_plugin")

# What the self-check found wrong, by kernel and kind of layer.
_faults: dict[tuple, str] = {}


class FallbackError(RuntimeError):
    """Strict mode met something that would otherwise have run on another kernel."""


def get_kernel(name: str) -> Kernel:
    return import_module(f"vllm_attn_plugin.kernels.{name}").KERNEL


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


def route(kernel: Kernel, layer: Layer, features: Features, strict: bool) -> Kernel:
    """`kernel` if it can run `features` on `layer`, or else the first fallback that can."""
    if (refusal := _refusal(kernel, layer, features)) is None:
        return kernel
    passed_over = [(kernel, refusal)]
    for taker in fallbacks(kernel, layer.device):
        if (refusal := _refusal(taker, layer, features)) is None:
            break
        # A fallback's limits are no news to someone who asked for another kernel. Its faults are.
        if _fault(taker, layer):
            passed_over.append((taker, refusal))
    problem = " ".join(
        f"The {each.name} kernel cannot run this attention: {why}." for each, why in passed_over
    )
    if refusal is not None:
        raise RuntimeError(f"{problem} No kernel is left. Report this with the output of `vllm-attn verify`.")
    report_fallback(problem, taker.name, strict)
    return taker


def distrust(kernel: Kernel, layer: Layer, fault: str) -> None:
    """From now on, `route` and `cache_writer` pass over `kernel` for layers of this kind."""
    _faults[_kind(kernel, layer)] = fault


def cache_writer(kernel: Kernel, layer: Layer) -> Kernel:
    """Any kernel can write any cache, so only a fault moves the write to a fallback."""
    if not _fault(kernel, layer):
        return kernel
    return next(other for other in fallbacks(kernel, layer.device) if not _fault(other, layer))


def _refusal(kernel: Kernel, layer: Layer, features: Features) -> str | None:
    return _fault(kernel, layer) or kernel.refusal(layer, features)


def _fault(kernel: Kernel, layer: Layer) -> str | None:
    return _faults.get(_kind(kernel, layer)) if _faults else None


def _kind(kernel: Kernel, layer: Layer) -> tuple:
    return kernel.name, replace(layer, device=torch.device(layer.device.type), block_size=layer.paged)


def fallbacks(kernel: Kernel, device: torch.device) -> Iterator[Kernel]:
    """The kernels behind `kernel` that are available on `device`, in order."""
    while kernel.fallback is not None:
        kernel = get_kernel(kernel.fallback)
        if kernel.unavailable(device) is None:
            yield kernel


def conflict(rival: str) -> ValueError:
    """The error for a host's own setting that asks for something other than our variable does."""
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
            f"{problem}. Strict mode forbids falling back to {instead}: choose that instead, "
            f"or unset {settings.STRICT_VARIABLE}."
        )
    warn_once(f"{problem}. Falling back to {instead}.")


@cache
def warn_once(message: str) -> None:
    logger.warning(message)

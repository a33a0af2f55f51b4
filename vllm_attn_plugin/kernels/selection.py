"""Which kernel runs: the one asked for, or the first of its fallbacks that can."""

import logging
from collections.abc import Iterator
from functools import cache
from importlib import import_module

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.layer import Layer
from vllm_attn_plugin.visibility.features import Features

logger = logging.getLogger("vllm_attn_plugin")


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
    if (refusal := kernel.refusal(layer, features)) is None:
        return kernel
    taker = next(other for other in fallbacks(kernel, layer.device) if not other.refusal(layer, features))
    report_fallback(f"The {kernel.name} kernel cannot run this attention: {refusal}", taker.name, strict)
    return taker


def fallbacks(kernel: Kernel, device: torch.device) -> Iterator[Kernel]:
    """The kernels behind `kernel` that are available on `device`, in order."""
    while kernel.fallback is not None:
        kernel = get_kernel(kernel.fallback)
        if kernel.unavailable(device) is None:
            yield kernel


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

"""The device, the kernel and the engine that a command works with."""

import logging
import os
import sys
from dataclasses import fields
from importlib import import_module
from types import ModuleType

import torch

from vllm_attn_plugin.cli.output import UsageError, one_line, progress
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.route import get_kernel


def chosen_device(name: str | None) -> torch.device:
    """The named device, or else the accelerator, or else the CPU, as a tensor's `.device` gives it."""
    try:
        wanted = name.strip().lower() if name else torch.accelerator.current_accelerator(check_available=True)
        tensor = torch.ones(1, device=wanted or "cpu")
        tensor.item()
        return tensor.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"The device {name or wanted!r} cannot be used: {one_line(error)}") from error


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    return f"{device} ({torch.get_device_module(device).get_device_name(device)})"


def usable_kernel(name: str, device: torch.device) -> Kernel:
    if cause := get_kernel(name).unavailable(device):
        raise UsageError(f"The {name} kernel is unavailable: {cause}.")
    return get_kernel(name)


def load_vllm() -> ModuleType:
    """Import vLLM with little logging, and make it run its engine in this process."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return import_vllm()


def import_vllm() -> ModuleType:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns of having no CUDA
    if sys.stderr.isatty() and "vllm" not in sys.modules:
        progress("Importing vLLM...")
    try:
        import_module("vllm.engine.arg_utils")
    except Exception as error:
        raise UsageError(f"This needs vLLM, which cannot be imported: {one_line(error)}") from error
    return import_module("vllm")


def start_up_error(error: Exception) -> str:
    """An error's message. From pydantic's dump of the configuration, it keeps only the option and cause."""
    if not hasattr(error, "errors"):
        return f"{type(error).__name__}: {error}"
    lines, options = [], {field.name for field in fields(import_vllm().EngineArgs)}
    for each in error.errors():
        name = str(each["loc"][0]) if each["loc"] else ""
        if name in options:  # or else it is a field of the model's config
            name = f"--{name.replace('_', '-')}"
        lines.append(f"{name} {each['input']}: " * bool(name) + each["msg"].removeprefix("Value error, "))
    return "\n".join(lines)

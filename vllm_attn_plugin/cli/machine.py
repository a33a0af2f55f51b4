"""The device, the kernel and the engine that a command works with."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from vllm_attn_plugin import entry_points, settings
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
    return _import_vllm()


def _import_vllm() -> ModuleType:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns of having no CUDA
    if sys.stderr.isatty() and "vllm" not in sys.modules:
        progress("Importing vLLM...")
    try:
        import_module("vllm.engine.arg_utils")
    except Exception as error:
        raise UsageError(f"This needs vLLM, which cannot be imported: {one_line(error)}") from error
    return import_module("vllm")


def engine_arguments(model: str, flags: list[str]) -> Any:
    """vLLM's `EngineArgs` for a model that exists, under the flags that `vllm serve` would take."""
    path = Path(model := model.strip()).expanduser()
    if path.exists():
        model = str(path.parent if path.name == "config.json" else path)
    elif model.startswith(("/", ".", "~")):  # vLLM would go on to look for this path on the hub
        raise UsageError(f"There is no folder {model!r}.")
    vllm = _import_vllm()
    from vllm.config import AttentionConfig
    from vllm.transformers_utils.config import get_config
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    try:
        if settings.backend() != settings.OFF:
            entry_points.validate_skips()
    except ValueError as error:
        raise UsageError(error) from error

    def refuse(message: str) -> None:
        raise UsageError(message)

    parser = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    parser.error = refuse
    try:
        with _unlogged():
            arguments = vllm.EngineArgs.from_cli_args(parser.parse_args([f"--model={model}", *flags]))
        AttentionConfig.validate_backend_before(arguments.attention_backend)
    except UsageError:
        raise
    except Exception as error:  # a bad --config file alone can raise three kinds of error
        raise UsageError(f"vLLM cannot use {' '.join(flags)!r}: {one_line(error, 1000)}") from error
    try:
        with _unlogged():
            source = arguments.hf_config_path or arguments.model
            revisions = (arguments.revision, arguments.code_revision)
            get_config(
                source,
                arguments.trust_remote_code,
                *revisions,
                arguments.config_format,
                token=arguments.hf_token,
            )
    except Exception as error:
        # A first line that ends in a colon only announces the cause.
        cause = " ".join(re.split(r"(?<!:)\n|Please verify", str(error))[0].split())
        raise UsageError(f"No model config can be read from {model!r}: {cause}") from error
    return arguments


def start_up_error(error: Exception) -> str:
    """An error's message. From pydantic's dump of the configuration, it keeps only the option and cause."""
    if not hasattr(error, "errors"):
        return f"{type(error).__name__}: {error}"
    lines, options = [], {field.name for field in fields(_import_vllm().EngineArgs)}
    for each in error.errors():
        name = str(each["loc"][0]) if each["loc"] else ""
        if name in options:  # or else it is a field of the model's config
            name = f"--{name.replace('_', '-')}"
        lines.append(f"{name} {each['input']}: " * bool(name) + each["msg"].removeprefix("Value error, "))
    return "\n".join(lines)


@contextmanager
def _unlogged() -> Iterator[None]:
    """Silence logging, since vLLM logs a failure before raising it, at times with a traceback per try."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)

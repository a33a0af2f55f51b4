"""The questions that need torch or vLLM. Each runs in its own process, as an import can hang or crash.

A process prints each answer as soon as it has it, so the answers so far survive a time-out.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from traceback import walk_tb
from typing import Any

from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.output import one_line
from vllm_attn_plugin.entry_points import CPU_PATCHES, DIFFUSION_PATCHES, PATCH_PACKAGES
from vllm_attn_plugin.patching.registry import installed, patches_in

Answers = Iterator[dict[str, Any]]
_MARK = "vllm-attn answer: "


@dataclass
class Reply:
    answers: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False


def ask(question: Callable[[], Answers], seconds: float) -> Reply:
    command = [sys.executable, "-P", "-m", __name__, question.__name__]
    # Without bytecode files, importing vLLM takes three times as long, every time.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    reply = Reply()
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds, env=environment)
        output = done.stdout
        if done.returncode:
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            reply.error = f"its process ended with status {done.returncode}. {last_words}".strip()
    except subprocess.TimeoutExpired as expired:
        output, reply.timed_out = expired.stdout or b"", True
    for line in output.decode(errors="replace").splitlines():
        if _MARK in line:
            reply.answers |= json.loads(line.partition(_MARK)[2])
    reply.error = reply.answers.pop("error", reply.error)
    return reply


def kernels() -> Answers:
    import torch

    from vllm_attn_plugin.cli.machine import chosen_device, device_name
    from vllm_attn_plugin.kernels.route import default_kernel, get_kernel

    device = chosen_device(None)
    count = torch.get_device_module(device).device_count()
    yield {"devices": [device_name(torch.device(device.type, index)) for index in range(count)]}
    causes = {name: get_kernel(name).unavailable(device) for name in settings.KERNEL_NAMES}
    yield {"unavailable": causes, "default_kernel": default_kernel(device).name}


def engine() -> Answers:
    from vllm.platforms import current_platform

    platform = type(current_platform)
    yield {
        "platform": f"{platform.__module__}.{platform.__name__}",
        "device_type": current_platform.device_type,
    }

    # Import this first: the plugin's API check would blame vLLM for another package's failure to import.
    import_module("vllm.config")

    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if not current_platform.device_type:
        raise RuntimeError(_why_no_platform())
    if not any(patch.name == "start_up" for patch in installed()):  # switched off, or shut out
        yield {"starts": True, "patches": {}}
        return

    from vllm_attn_plugin.engine import compat
    from vllm_attn_plugin.platforms.detection import platform_name

    if on_our_cpu := platform_name() == "cpu":
        compat.require(compat.CPU_RUNNER_API, "serve on the CPU")
    patches = {patch.name: patch for package in PATCH_PACKAGES for patch in patches_in(package)}
    fields = ("purpose", "reason", "scope", "exit")
    stated = {name: {field: getattr(patch, field) for field in fields} for name, patch in patches.items()}
    yield {"starts": True, "auto_serves": platform_name() != "cuda", "patches": stated}
    # The CPU's worker and vllm-omni install their patches later.
    later = [*patches_in(DIFFUSION_PATCHES), *(patches_in(CPU_PATCHES) if on_our_cpu else ())]
    # Patches that import a model are the slowest to check, so they go last.
    for patch in sorted(patches.values(), key=lambda patch: "executor.models" in next(iter(patch.edits))):
        yield {f"patch {patch.name}": patch in (*installed(), *later) and patch.is_active()}


def _why_no_platform() -> str:
    from vllm_attn_plugin.platforms.detection import device_files

    if files := device_files():
        return (
            f"vLLM finds no platform, yet {files[0]} exists. Repair the driver or the vLLM build, or set "
            f"{settings.BACKEND_VARIABLE}=torch to serve on the CPU"
        )
    return "vLLM finds no platform, and ours for the CPU is switched off or shut out"


def _blame(error: BaseException) -> str:
    """A sentence naming the package whose import raised. Empty if that is vLLM, torch or the plugin."""
    importing = [
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in walk_tb((error.__cause__ or error).__traceback__)
        if frame.f_code.co_name == "<module>"
    ]
    if not importing or importing[-1] in ("vllm", "vllm_attn_plugin", "torch"):
        return ""
    return f"{importing[-1]} is installed but fails to import, so repair or remove it. "


def _answer(question: str) -> None:
    try:
        for answer in globals()[question]():
            print(_MARK + json.dumps(answer), flush=True)
    except Exception as error:
        cause = f" Caused by {one_line(error.__cause__)}" if error.__cause__ else ""
        print(_MARK + json.dumps({"error": _blame(error) + one_line(error, 4000) + cause}), flush=True)
    os._exit(0)  # torch takes a second to shut down


if __name__ == "__main__":
    _answer(sys.argv[1])

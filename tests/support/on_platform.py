"""Puts this process on a vendor's real platform and backend, with every tensor on the CPU."""

import os
import sys
from contextlib import contextmanager
from importlib import import_module

from vllm_attn_plugin.patching.importing import when_imported

_AS_ON_THE_CPU = (
    *("device_type", "dispatch_key", "dist_backend", "simple_compile_backend", "check_and_update_config"),
    *("uses_standalone_cpu_model_runner", "is_pin_memory_available", "manual_seed_all", "set_device"),
    "get_current_memory_usage",
)


@contextmanager
def on_platform(name):
    """Yield the options that an engine then needs. Enter it once, before vLLM is imported."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    when_imported("vllm.model_executor.models.registry", _inspect_in_process)
    if name == "xpu":  # the worker is the CPU platform's, and the native operators are the stand-in's
        import_module("tests.platforms.xpu.fake_device")
        when_imported("vllm.platforms.xpu", _xpu_on_the_cpu)
        when_imported("vllm.model_executor.custom_op", _plain_layers)
        yield {}
        return
    stdout, sys.stdout = sys.stdout, sys.stderr  # vLLM's logger keeps the stream that it first sees
    device = import_module("tests.platforms.ascend.on_runner.device")
    sys.stdout = stdout
    with device._Unpinned():
        yield {"worker_cls": device.WORKER, "enforce_eager": True}


def _inspect_in_process(registry):
    registry._run_in_subprocess = lambda inspect: inspect()


def _xpu_on_the_cpu(module):
    from vllm.platforms.interface import Platform

    cpu = import_module("vllm_attn_plugin.platforms.cpu.platform").CpuPluginPlatform
    for name in _AS_ON_THE_CPU:
        setattr(module.XPUPlatform, name, vars(cpu)[name])
    for name in ("get_device_communicator_cls", "opaque_attention_op"):
        setattr(module.XPUPlatform, name, vars(Platform)[name])


def _plain_layers(module):
    module.CustomOp.dispatch_forward = lambda layer, *args, **kwargs: layer.forward_native

"""`vllm-attn` on vLLM's real XPU platform, backends and Intel's wrapper, with every tensor on the CPU.

Only the device is faked: the worker is the CPU platform's, and the native operators are the stand-in's.
"""

import sys
from importlib import import_module

from vllm_attn_plugin.cli.main import main
from vllm_attn_plugin.patching.importing import when_imported

AS_ON_THE_CPU = (
    *("device_type", "dispatch_key", "dist_backend", "simple_compile_backend", "check_and_update_config"),
    *("uses_standalone_cpu_model_runner", "is_pin_memory_available", "manual_seed_all", "set_device"),
    "get_current_memory_usage",
)


def _on_the_cpu(module):
    from vllm.platforms.interface import Platform

    cpu = import_module("vllm_attn_plugin.platforms.cpu.platform").CpuPluginPlatform
    for name in AS_ON_THE_CPU:
        setattr(module.XPUPlatform, name, vars(cpu)[name])
    for name in ("get_device_communicator_cls", "opaque_attention_op"):
        setattr(module.XPUPlatform, name, vars(Platform)[name])


def _plain_layers(module):
    module.CustomOp.dispatch_forward = lambda layer, *args, **kwargs: layer.forward_native


if __name__ == "__main__":
    import_module("tests.platforms.xpu.fake_device")
    when_imported("vllm.platforms.xpu", _on_the_cpu)
    when_imported("vllm.model_executor.custom_op", _plain_layers)
    when_imported(
        "vllm.model_executor.models.registry",
        lambda module: setattr(module, "_run_in_subprocess", lambda inspect: inspect()),
    )
    sys.exit(main())

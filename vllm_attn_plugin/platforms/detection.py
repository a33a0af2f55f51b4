"""Which platform this is, and whether one of our platform classes should be vLLM's."""

from collections.abc import Callable, Iterable
from glob import glob

from vllm import platforms
from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.settings import PLUGIN_NAME

CPU_PLATFORM = "vllm_attn_plugin.platforms.cpu.platform.CpuPluginPlatform"
XPU_PLATFORM = "vllm_attn_plugin.platforms.xpu.platform.XpuPluginPlatform"
STOCK_XPU_PLATFORM = "vllm.platforms.xpu.XPUPlatform"
# NVIDIA, AMD, Ascend, Intel and others' GPUs, and Gaudi and TPUs.
DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/davinci[0-9]*", "/dev/dri/renderD*", "/dev/accel*")
_NAMES = {"vllm_ascend.platform.NPUPlatform": "ascend", XPU_PLATFORM: "xpu", CPU_PLATFORM: "cpu"}


def platform_name() -> str:
    """This host's name in `settings.PLATFORMS`. Any platform left to its own backends counts as `cuda`."""
    paths = (f"{base.__module__}.{base.__name__}" for base in type(platforms.current_platform).__mro__)
    return next((_NAMES[path] for path in paths if path in _NAMES), "cuda")


def platform_to_activate(backend: str) -> str | None:
    """The platform class that vLLM should use, or None. vLLM allows only one plugin to name a platform."""
    plugins = load_plugins_by_group(PLATFORM_PLUGINS_GROUP)
    if _detected(detect for name, detect in plugins.items() if name != PLUGIN_NAME):
        return None
    if builtin := _detected(platforms.builtin_platform_plugins.values()):
        return XPU_PLATFORM if builtin == [STOCK_XPU_PLATFORM] else None
    if backend != "torch" and (files := device_files()):
        logger.warning_once(
            "vLLM found no platform, yet %s exists: the accelerator's driver or vLLM build is probably "
            "broken. To serve on the CPU instead, set %s=torch.",
            files[0],
            settings.BACKEND_VARIABLE,
        )
        return None
    return CPU_PLATFORM


def device_files() -> list[str]:
    return [path for pattern in DEVICE_FILES for path in glob(pattern)]


def _detected(detectors: Iterable[Callable[[], str | None]]) -> list[str]:
    found = []
    for detect in detectors:
        try:
            found.append(detect())
        except Exception:  # vLLM runs the same detector, reports its failure, and goes on without it
            continue
    return [platform for platform in found if platform]

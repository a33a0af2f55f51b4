"""The platform class. Importing it loads Intel's native libraries, so only detection names it."""

from vllm.platforms.xpu import XPUPlatform


class XpuPluginPlatform(XPUPlatform):
    """vLLM still sees an XPU. The common hooks give this class its dense layers, and leave it the rest."""

    plugin_host = "vllm_attn_plugin.engine.platforms.xpu.host.XpuHost"

"""The platform class. Importing it loads Intel's native libraries, so only detection names it."""

from vllm.platforms.xpu import XPUPlatform


class XpuPluginPlatform(XPUPlatform):
    """vLLM still sees an XPU. This class only names our policy."""

    plugin_policy = "vllm_attn_plugin.platforms.xpu.policy.XpuPolicy"

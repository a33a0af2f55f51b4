"""The platform class. Importing it loads Intel's native libraries, so only detection names it."""

from vllm.platforms.xpu import XPUPlatform


class XpuPluginPlatform(XPUPlatform):
    """vLLM's XPU platform, under a name that shows in its log that the plugin is active."""

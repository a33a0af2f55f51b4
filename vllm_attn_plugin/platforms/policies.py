"""The policy of each platform."""

from vllm_attn_plugin.engine.policy import Policy
from vllm_attn_plugin.platforms.ascend.policy import AscendPolicy
from vllm_attn_plugin.platforms.cpu.policy import CpuPolicy
from vllm_attn_plugin.platforms.xpu.policy import XpuPolicy

# By the names in `settings.PLATFORMS`.
POLICIES: dict[str, type[Policy]] = {
    "ascend": AscendPolicy,
    "xpu": XpuPolicy,
    "cuda": Policy,
    "cpu": CpuPolicy,
}

"""What one engine has learnt in this process. Two engines share none of it."""

from dataclasses import dataclass, field

from vllm.config import VllmConfig

from vllm_attn_plugin.checks.self_check import SelfCheck


@dataclass
class EngineRecord:
    self_check: SelfCheck = field(default_factory=SelfCheck)


def record_of(config: VllmConfig) -> EngineRecord:
    # A drafter gets a `VllmConfig` of its own, but shares this section, which also lists the layers.
    return vars(config.compilation_config).setdefault("_vllm_attn_plugin_record", EngineRecord())

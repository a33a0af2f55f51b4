"""Each layer that vLLM builds is compared with the model's reference, mended, and given its backend."""

from typing import Any

from vllm.config import VllmConfig

from vllm_attn_plugin.engine.built_layer import spec_of_arguments
from vllm_attn_plugin.engine.record import BuiltLayer
from vllm_attn_plugin.engine.selection import treat


def audit_layer(config: VllmConfig, layer: Any, arguments: dict[str, Any]) -> BuiltLayer:
    built, drafter = spec_of_arguments(config, layer, arguments), _is_drafter(config, arguments)
    return BuiltLayer(built, built, built, treat(config, built, drafter), drafter)


def _is_drafter(config: VllmConfig, arguments: dict[str, Any]) -> bool:
    from vllm.compilation import backends

    return config.speculative_config is not None and backends.model_tag != "backbone"

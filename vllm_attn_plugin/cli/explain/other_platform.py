"""Makes vLLM's configuration as it would be on a platform that this host need not have."""

from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from vllm_attn_plugin.engine.policy import Policy
from vllm_attn_plugin.engine.state import EngineState, attach
from vllm_attn_plugin.platforms.detection import platform_name
from vllm_attn_plugin.platforms.policies import POLICIES


def configure_for(platform: str | None, engine_args: Any) -> VllmConfig:
    """The configuration for vLLM's `EngineArgs`, on `platform` or else on this host."""
    policy = assumed_policy(platform) if platform else POLICIES[platform_name()]()
    attach(engine_args.compilation_config, EngineState(policy))
    with ExitStack() as stack:
        if platform_name() == "cpu" and platform not in (None, "cpu"):  # hide the CPU platform's limits
            for method, answer in (
                ("uses_standalone_cpu_model_runner", False),
                ("support_static_graph_mode", True),
            ):
                stack.enter_context(mock.patch.object(type(current_platform), method, return_value=answer))
        if platform in (None, platform_name()):
            return engine_args.create_engine_config()
        # This host may lack the format, and how weights are stored changes no layer's rule.
        engine_args.quantization = None
        stack.enter_context(mock.patch.object(ModelConfig, "_verify_quantization"))
        config = engine_args.create_engine_config()
    policy.assume_quantisation(config)
    return config


def assumed_policy(platform: str) -> Policy:
    """The policy of `platform`, with its vendor's package taken to be installed."""

    class Assumed(POLICIES[platform]):  # type: ignore[valid-type, misc]
        # Without torch-npu, torch has no name for an NPU.
        device = torch.device("meta" if platform == "ascend" else platform)

        def unavailable(self, kernel: str) -> str | None:
            return None if kernel == platform else super().unavailable(kernel)

    return Assumed()

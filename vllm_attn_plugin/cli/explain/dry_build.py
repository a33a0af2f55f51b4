"""Builds a model's layers as vLLM would, on the meta device and in a process of their own."""

import os
import re
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config

from vllm_attn_plugin import entry_points, releases, settings
from vllm_attn_plugin.cli.output import one_line
from vllm_attn_plugin.cli.serve_line import native_class_advice
from vllm_attn_plugin.engine import lifecycle
from vllm_attn_plugin.engine.layers import BuiltLayer
from vllm_attn_plugin.engine.policy import host_policy
from vllm_attn_plugin.engine.selection.selector import select_kinds
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.models.isolation import IsolatedError, run_isolated
from vllm_attn_plugin.models.tables import remember_arguments
from vllm_attn_plugin.models.weightless import ZerosForUnknowns
from vllm_attn_plugin.patching.registry import install, patches_in

TIME_LIMIT = 300.0  # seconds
_V4_TYPES = ("deepseek_v4", "deepseek_v41")
_OF_A_HOST = re.compile("cuda|triton|device|meta|kernel|platform|not subscriptable", re.IGNORECASE)


@dataclass(frozen=True)
class DryBuild:
    layers: dict[str, BuiltLayer] = field(default_factory=dict)
    refusal: str | None = None  # an error that real start-up would raise too
    failure: str | None = None  # any other error, which may be this host's alone


class _Unused:
    """Stands for CUDA's events and streams. It is a class because vLLM names them in annotations."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass


def dry_build(config: VllmConfig) -> DryBuild:
    """Build the layers on one rank and on our torch kernel. Neither changes a layer's rule."""
    with TemporaryDirectory() as folder:
        try:
            return run_isolated(partial(_build, config, Path(folder)), TIME_LIMIT)
        except IsolatedError as error:
            return DryBuild(failure=str(error))


def _build(config: VllmConfig, folder: Path) -> DryBuild:
    from vllm import distributed
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.model_loader import utils as loading
    from vllm.utils.torch_utils import set_default_torch_dtype

    torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
    # The configuration was already validated for the backend that would really serve, so do not refuse it
    # here.
    if releases.untested("vllm"):
        settings.also_skip(releases.REFUSAL)
    if settings.backend() == settings.OFF:
        settings.also_skip(settings.ALL)
    os.environ |= {settings.BACKEND_VARIABLE: "torch", "GLOO_SOCKET_IFNAME": "lo"}
    config.parallel_config, config.kv_transfer_config = ParallelConfig(), None
    config.attention_config.backend, config.attention_config.backend_per_kind = None, {}
    config.cache_config.cache_dtype = "auto"
    if config.model_config.quantization is None:  # it may stand for another platform's
        config.quant_config = None
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        entry_points.register()
        state = state_of(config)
        state.policy.assume_rotary_classes(config)
        state.policy, state.requests, state.unavailable_kernel = host_policy(), {}, None
        select_kinds(config)
        for package in state.policy.worker_patches:
            # Before vLLM 0.31 there is no runner for the CPU, and building a model needs none.
            install(*(patch for patch in patches_in(package) if not any(patch.lost_modules())))
        distributed.init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        remember_arguments()
        remember_arguments(CustomOp)
        try:
            # Some constructors make CUDA's events and streams, whatever the platform.
            streams = mock.patch.multiple(torch.cuda, Event=_Unused, Stream=_Unused)
            with torch.device("meta"), ZerosForUnknowns(), streams:
                if config.model_config.hf_config.model_type in _V4_TYPES:
                    lifecycle.build_model(config, partial(_v4_attention, config))
                else:
                    loading.initialize_model(config)
        except Exception as error:
            if hasattr(error, "refusal_name"):
                return DryBuild(refusal=str(error))
            # The checks in vLLM's Transformers backend depend on no device, so start-up would fail too.
            if isinstance(error, ValueError) and config.model_config.using_transformers_backend():
                return DryBuild(refusal=f"{one_line(error, 600)}{native_class_advice(config.model_config)}")
            if isinstance(error, TypeError | LookupError | ArithmeticError) and not _OF_A_HOST.search(
                str(error)
            ):
                return DryBuild(refusal=f"vLLM cannot build this configuration: {one_line(error, 600)}")
            return DryBuild(failure=one_line(error, 600))
    return DryBuild(state.layers)


def _v4_attention(config: VllmConfig) -> torch.nn.Module:
    """The attention layers of DeepSeek V4 or V4.1. The rest of each platform's model needs its device."""
    text = config.model_config.hf_config
    base = import_module(f"vllm.models.{text.model_type}.attention").DeepseekV4Attention
    members = {
        "get_padded_num_q_heads": classmethod(lambda cls, heads: heads),
        "forward_mqa": None,
        "_o_proj": None,
    }
    layer_class = type(base.__name__, (base,), members)
    config.kernel_config.enable_jit_warmup, config.cache_config.cache_dtype = False, "fp8_ds_mla"
    lists = torch.empty(1, text.index_topk, dtype=torch.int32)
    names = (f"model.layers.{index}.attn" for index in range(text.num_hidden_layers))
    return torch.nn.ModuleList(layer_class(config, name, lists) for name in names)

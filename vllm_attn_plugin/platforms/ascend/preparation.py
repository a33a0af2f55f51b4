"""What a worker does on its NPU outside sleep mode's memory pools, and before memory is shared out.

vllm-ascend builds layers in one pool and metadata builders in another. A sleep discards what was made
there, and `empty_cache()` fails inside either.
"""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin.engine.impl import PluginImpl
from vllm_attn_plugin.engine.model_rules import layer_kinds
from vllm_attn_plugin.engine.record import record_of
from vllm_attn_plugin.engine.report import SPAN_ROUTE
from vllm_attn_plugin.engine.selection import treat
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.kernels.ascend.limits import BLOCK_SIZE
from vllm_attn_plugin.kernels.ascend.softcap import open_package
from vllm_attn_plugin.kernels.liveness import require_live
from vllm_attn_plugin.kernels.route import warn_once
from vllm_attn_plugin.platforms.ascend import stock
from vllm_attn_plugin.platforms.ascend.span_steps import SpanRoute


def open_soft_cap_package(config: VllmConfig, device: torch.device) -> None:
    """Before any worker measures its memory, if a layer will need flash-attn-npu."""
    for kind in layer_kinds(config):
        spec = replace(kind.spec, cached=True, block_size=BLOCK_SIZE)
        if not spec.scores.softcap or treat(config, kind.spec).kernel != KERNEL.name:
            continue
        if KERNEL.refusal(shape := spec.shape(KERNEL, device), spec.features) is None:
            try:
                open_package(shape)
            except Exception as error:  # the self-check meets it again, and falls back
                require_live(device, error)
                warn_once(f"flash-attn-npu failed its first call: {type(error).__name__}: {error}")
            return


def check_layers(config: VllmConfig, device: torch.device) -> None:
    """The self-check of each layer that our kernels run, which also makes the tensors that they keep."""
    built = record_of(config).layers
    for name, layer in config.compilation_config.static_forward_context.items():
        impl: Any = getattr(layer, "impl", None)
        if isinstance(impl, PluginImpl):
            impl.settle(layer, config, BLOCK_SIZE, device)  # the runner splits larger pages
            impl.is_prepared = True
        elif name in built and stock.SPAN_STEPS in built[name].treatment.corrections:
            setattr(impl, SPAN_ROUTE, SpanRoute.checked(config, built[name].spec, impl, device))

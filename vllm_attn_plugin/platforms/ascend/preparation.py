"""What a worker does on its NPU outside sleep mode's memory pools, and before memory is shared out.

vllm-ascend builds layers in one pool and metadata builders in another. A sleep discards what was made
there, and `empty_cache()` fails inside either.
"""

from dataclasses import replace

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin.engine.layers import RoutedImpl
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.kernels.ascend.contract import BLOCK_SIZE
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.kernels.ascend.softcap import open_package
from vllm_attn_plugin.kernels.liveness import require_live
from vllm_attn_plugin.kernels.route import warn_once
from vllm_attn_plugin.platforms.ascend.span_steps import route_span_steps


def open_soft_cap_package(config: VllmConfig, device: torch.device) -> None:
    """Make flash-attn-npu's first call, which takes memory on every card, if a layer will need it."""
    for kind, selection in forecast_of(config).selections.items():
        spec = replace(kind, cached=True, block_size=BLOCK_SIZE)
        if not spec.scores.softcap or selection.kernel != KERNEL.name:
            continue
        if KERNEL.unsupported(shape := spec.shape(KERNEL, device), spec.features) is None:
            try:
                open_package(shape)
            except Exception as error:  # the self-check will meet this error again, and fall back
                require_live(device, error)
                warn_once(f"flash-attn-npu failed its first call: {type(error).__name__}: {error}")
            return


def check_layers(config: VllmConfig, device: torch.device) -> None:
    """Self-check each layer that our kernels run. That also makes the masks that the kernels keep."""
    layers = config.compilation_config.static_forward_context
    for layer in layers.values():
        if isinstance(impl := getattr(layer, "impl", None), RoutedImpl):
            impl.run_self_check(layer, config, BLOCK_SIZE, device)  # the runner splits larger pages
            impl.checked_early = True
    route_span_steps(config, layers, device)

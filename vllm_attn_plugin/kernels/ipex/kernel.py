"""The `ipex` kernel: what it supports, and its entry points."""

from importlib import import_module, metadata
from typing import ClassVar

import torch

from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.ipex.lowering import lower
from vllm_attn_plugin.kernels.lowering import Lowering
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.device_batch import Batch
from vllm_attn_plugin.visibility.features import Feature
from vllm_attn_plugin.visibility.pieces import NOT_PIECES

DISTRIBUTION = "intel-extension-for-pytorch"
RELEASE = "2.8"


class IpexKernel(Kernel):
    name = "ipex"
    lacks: ClassVar[dict[Feature, str]] = {
        **NOT_PIECES,
        Feature.SINKS: "IPEX's operator has no such argument",
        Feature.ALIBI: "IPEX's operator rejects the slopes",
        Feature.FP8: "IPEX's operator ignores the scales",
        Feature.VALUE_SIZE: "IPEX's operator has one head size",
    }
    block_size_step = 1

    def unavailable(self, device: torch.device) -> str | None:
        # Beside the wrong torch, importing IPEX raises an unrelated error. So ask its metadata first.
        try:
            version = metadata.version(DISTRIBUTION)
        except metadata.PackageNotFoundError:
            version = None
        if not torch.__version__.startswith(f"{RELEASE}."):
            return (
                f"{DISTRIBUTION} (installed: {version or 'none'}) ended at torch {RELEASE}, "
                f"and this is torch {torch.__version__}. "
                "On an Intel GPU use the xpu kernel, and on a CPU the torch kernel"
            )
        if version is None or not version.startswith(f"{RELEASE}."):
            return f"it needs {DISTRIBUTION} {RELEASE}, and {version or 'none'} is installed"
        if device.type != "cpu":
            return f"it takes CPU tensors, not {device.type} ones"
        try:
            import_module("intel_extension_for_pytorch")
        except Exception as error:
            return f"importing {DISTRIBUTION} {version} failed with {type(error).__name__}: {error}"
        return None

    def lower(self, batch: Batch, layer: LayerShape, block_table: torch.Tensor | None) -> Lowering:
        return lower(batch.to_host(), layer.device, block_table)


KERNEL = IpexKernel()

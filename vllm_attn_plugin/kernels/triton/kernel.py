"""The `triton` kernel: what it supports, and its entry points."""

import torch

from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.lowering import Lowering
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.triton.tile import MAX_HEAD_SIZE
from vllm_attn_plugin.visibility.device_batch import Batch
from vllm_attn_plugin.visibility.features import Features


class TritonKernel(Kernel):
    name = "triton"
    default_on = ("cuda", "xpu")
    replays_in_graphs = True
    replays_any_lengths = True
    ignores_unseen_keys = True

    def unavailable(self, device: torch.device) -> str | None:
        try:
            import triton
        except Exception as error:
            return f"importing Triton failed with {type(error).__name__}: {error}"
        if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
            return f"it needs Triton 3.6 or later, not {triton.__version__}"
        if device.type in self.default_on or (device.type == "cpu" and triton.knobs.runtime.interpret):
            return None
        return f"it needs a GPU, or TRITON_INTERPRET=1 on the CPU, and the device is {device.type}"

    def unsupported(self, layer: LayerShape, features: Features) -> str | None:
        if (size := max(layer.head_size, layer.value_size)) > MAX_HEAD_SIZE:
            return f"it takes head sizes up to {MAX_HEAD_SIZE}, not {size}"
        if layer.device.type == "cpu" and layer.dtype == torch.bfloat16:
            return "Triton's interpreter cannot multiply bfloat16"
        if layer.kv_dtype == torch.float8_e4m3fn and _is_nvidia_before_ada(layer.device):
            return "Triton reads float8_e4m3fn only from NVIDIA compute capability 8.9"
        return super().unsupported(layer, features)

    def lower(self, batch: Batch, layer: LayerShape, block_table: torch.Tensor | None) -> Lowering:
        from vllm_attn_plugin.kernels.triton.launch import Launches

        return Launches.of(batch, layer, block_table)

    def write_cache(self, write: CacheWrite) -> None:
        from vllm_attn_plugin.kernels.triton.cache_write import write_cache

        # The interpreter rounds to fp8 wrongly.
        interpreted_fp8 = write.key.is_cpu and write.key_cache.element_size() == 1
        (super().write_cache if interpreted_fp8 else write_cache)(write)


def _is_nvidia_before_ada(device: torch.device) -> bool:
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 9)
    )


KERNEL = TritonKernel()

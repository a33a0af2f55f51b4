"""The platform class. vLLM imports it while it is itself half imported, so this imports little."""

from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class CpuPluginPlatform(Platform):
    """Our CPU platform. It is out of tree, not a `CpuPlatform`, so that vLLM's layers use plain torch."""

    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    # Some sampling functions are compiled in every mode, which would need a C++ compiler.
    simple_compile_backend = "eager"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_attn_plugin.platforms.cpu.worker.CpuWorker"

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None
    ) -> str:
        """The backend that the user named, for a layer that ours do not serve. Without one, it raises."""
        if selected_backend is None:
            raise ValueError(
                "On the CPU, vllm-attn-plugin has no backend for this model's sparse attention. "
                "Serve it on an accelerator."
            )
        return selected_backend.get_path()

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """Do nothing: the wheel's compiled kernels are for CUDA."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Do nothing: `torch.manual_seed`, which vLLM also calls, covers the CPU."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Do nothing: there is only one CPU device."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> float:
        return psutil.Process().memory_info().rss

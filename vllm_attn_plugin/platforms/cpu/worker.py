"""The worker: vLLM's own, less the parts that need an accelerator."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_attn_plugin.patching.registry import install, patches_in

# Unless `--kv-cache-memory-bytes` says otherwise, the cache takes at most this much, and at most
# this share of the free memory.
DEFAULT_CACHE_BYTES = 4 * 2**30
DEFAULT_CACHE_SHARE = 0.25


class CpuWorker(Worker):
    def init_device(self) -> None:
        from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

        install(*patches_in(f"{__package__}.patches"))
        self.device = torch.device("cpu")
        self.parallel_config.disable_custom_all_reduce = True
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = StandaloneCPUModelRunner(self.vllm_config, self.device)

    def load_model(self, **options: Any) -> None:
        threads = torch.get_num_threads()
        super().load_model(**options)
        # vLLM drops to one thread after loading, which suits a GPU. Here the threads do the work.
        torch.set_num_threads(threads)

    def sleep(self, level: int = 1) -> None:
        raise NotImplementedError(
            f"The CPU platform cannot sleep at level {level}, as it has no device memory to release. The "
            "engine is only paused, as by sleep(level=0): call wake_up() to resume."
        )

    def determine_available_memory(self) -> int:
        share = psutil.virtual_memory().available * DEFAULT_CACHE_SHARE / self.parallel_config.world_size
        return self.cache_config.kv_cache_memory_bytes or min(DEFAULT_CACHE_BYTES, int(share))

    def compile_or_warm_up_model(self) -> CompilationTimes:
        set_random_seed(self.model_config.seed)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager:
        return nullcontext()

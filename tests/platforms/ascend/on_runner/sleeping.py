"""The test worker in sleep mode, with its pools where each release of vllm-ascend has them."""

from pkgutil import resolve_name

from vllm_ascend.device_allocator.camem import CaMemAllocator

from tests.platforms.ascend.on_runner.device import HAS_V1_RUNNER, WORKER

Base = resolve_name(WORKER)


class StableWorker(Base):
    """0.23 discards all of a pool, and restores only the model's buffers."""

    def init_device(self):
        super().init_device()
        self._sleep_saved_buffers = {}

    def load_model(self):
        _vendors("load_model")(self)

    def initialize_from_config(self, kv_cache_config):
        _vendors("initialize_from_config")(self, kv_cache_config)

    def sleep(self, level=1):
        _vendors("sleep")(self, level)

    def wake_up(self, tags=None):
        _vendors("wake_up")(self, tags)


class NewerWorker(Base):
    """0.35 discards the cache, and at level 2 the parameters. Its own methods need more of an NPU."""

    def _maybe_get_memory_pool_context(self, tag):
        return CaMemAllocator.get_instance().use_memory_pool(tag=tag)

    def initialize_from_config(self, kv_cache_config):
        cache_pool = self._maybe_get_memory_pool_context("kv_cache")
        with self._maybe_get_memory_pool_context("runtime"):
            self.model_runner.initialize_kv_cache(kv_cache_config, kv_cache_allocation_context=cache_pool)

    def sleep(self, level=1):
        CaMemAllocator.get_instance().sleep(offload_tags=("weights", "runtime"))
        for weight in self.get_model().parameters() if level == 2 else ():
            weight.data.zero_()

    def wake_up(self, tags=None):
        pass


def _vendors(method):
    return resolve_name(f"vllm_ascend.worker.worker:NPUWorker.{method}")


Worker = StableWorker if HAS_V1_RUNNER else NewerWorker

"""vllm-omni's own layer, selector and plugin loader, on a platform whose device is the CPU."""

import inspect
import sys
from contextlib import contextmanager
from datetime import timedelta

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm_omni import plugins
from vllm_omni.diffusion.attention import selector
from vllm_omni.diffusion.attention.backends import registry
from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata
from vllm_omni.diffusion.attention.backends.utils import fa
from vllm_omni.diffusion.attention.layer import Attention
from vllm_omni.diffusion.config import set_current_diffusion_config
from vllm_omni.diffusion.data import DiffusionParallelConfig, OmniDiffusionConfig
from vllm_omni.diffusion.distributed import parallel_state
from vllm_omni.diffusion.forward_context import set_forward_context
from vllm_omni.platforms import current_omni_platform
from vllm_omni.platforms.interface import OmniPlatformEnum, UnspecifiedOmniPlatform

from tests.diffusion.omni.mindie import MindIE
from tests.diffusion.oracle import HEAD_SIZE, SCALE
from tests.support import vendors
from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.route import get_kernel

VENDOR_PLATFORMS = {"ascend": "npu", "xpu": "xpu"}


def _select_as_vendors_do(cls, selected_backend, head_size, allow_trtllm_default=False):
    lacks_flash = cls.device_name == "npu" and "mindiesd" not in sys.modules
    name = selected_backend or ("TORCH_SDPA" if lacks_flash else "FLASH_ATTN")
    return registry.DiffusionAttentionBackendEnum[name.upper().removesuffix("_HUB")].get_path()


class Omni:
    def __init__(self, monkeypatch):
        self._patch, self.kernel = monkeypatch, None
        self.mindie = MindIE()
        self._unpatch()
        # The configuration would bind a port on every interface, to see that it is free.
        monkeypatch.setattr(OmniDiffusionConfig, "_resolve_master_port", lambda config: 0)
        for variable in ("DIFFUSION_ATTENTION_BACKEND", "MINDIE_SD_FA_TYPE"):
            monkeypatch.delenv(variable, raising=False)
        self._configs, self.layers = {}, []  # an engine keeps these

    def restart(self):
        """Later layers belong to a new engine."""
        self._configs.clear()

    @staticmethod
    def vendor_of(kernel):
        """A platform with a stock backend that runs here. For `torch`, that takes no vendor's operator."""
        return VENDOR_PLATFORMS.get(kernel, "npu")

    @staticmethod
    def kernels_of(layer):
        """Those of ours that have run this layer."""
        own = layer.attention.layer
        kernels = {route.kernel for route in own.shared.rows if route.layer == own.name}
        return {kernel for kernel in kernels if not kernel.startswith("stock:")}

    def start(self, kernel=None, *, strict=False, platform=None, auto=False, mindie=False):
        """Load plugins as a worker does. With `auto`, `kernel` is the platform's own, and is not named."""
        self.kernel = kernel
        platform = platform or VENDOR_PLATFORMS.get(kernel, "unspecified")
        self._become(platform)
        if kernel == settings.OFF:
            self._unpatch()
        if mindie and platform == "npu":
            self._patch.setitem(sys.modules, "mindiesd", self.mindie)
        self._patch.setenv(settings.STRICT_VARIABLE, str(int(strict)))
        if kernel:
            self._patch.setenv(settings.BACKEND_VARIABLE, settings.AUTO if auto else kernel)
        for name in settings.KERNEL_NAMES if auto else ():
            self._patch.setattr(get_kernel(name), "default_on", ("cpu", platform) if name == kernel else ())
        self._patch.setattr(plugins, "omni_plugins_loaded", False)
        plugins.load_omni_general_plugins()

    def _unpatch(self):
        self._patch.setattr(registry, "_DIFFUSION_ATTN_OVERRIDES", {})
        self._patch.setattr(Attention, "_forward_impl", inspect.unwrap(Attention._forward_impl))

    def _become(self, platform):
        """Each test gets its own platform class, which no earlier one has patched."""
        base = UnspecifiedOmniPlatform
        select = _select_as_vendors_do
        if platform == "unspecified":
            select = inspect.unwrap(base.get_diffusion_attn_backend_cls.__func__)
        members = {
            "_omni_enum": OmniPlatformEnum(platform),
            "device_name": platform,
            "get_diffusion_attn_backend_cls": classmethod(select),
        }
        self._patch.setattr(current_omni_platform, "__class__", type("Platform", (base,), members))
        selector._cached_get_backend_cls.cache_clear()
        # vllm-omni looks for its flash function only once. This is vLLM's real wrapper of Intel's.
        has_flash = platform == "xpu" and get_kernel("xpu").unavailable(torch.device("cpu")) is None
        self._patch.setattr(fa, "HAS_FLASH_ATTN", has_flash)
        if has_flash:
            from vllm._xpu_ops import xpu_ops

            self._patch.setattr(fa, "flash_attn_varlen_func", xpu_ops.flash_attn_varlen_func)

    @contextmanager
    def configured(self, dtype=torch.float16, parallel=None, **options):
        """The context in which a worker builds and runs a model."""
        parallel_config = DiffusionParallelConfig(**(parallel or {}))
        config = OmniDiffusionConfig(dtype=dtype, parallel_config=parallel_config, **options)
        config = self._configs.setdefault(repr((dtype, parallel, options)), config)
        with set_current_diffusion_config(config), set_forward_context(omni_diffusion_config=config):
            yield config

    def layer(self, dtype=torch.float16, heads=2, kv_heads=1, head_size=HEAD_SIZE, causal=False, **options):
        config, scale = options.pop("config", {}), options.pop("scale", SCALE)
        with self.configured(dtype, **config):
            self.layers.append(Attention(heads, head_size, causal, scale, kv_heads, **options))
        return self.layers[-1]

    def attend(self, inputs, *, causal=False, role="self", scale=SCALE, fused=True, **metadata):
        """Run a new layer. If `fused`, the vendor's operator must run."""
        query, key, _ = inputs
        layer = self.layer(
            query.dtype, query.shape[2], key.shape[2], query.shape[3], causal, role=role, scale=scale
        )
        with self.running(fused):
            return layer(*inputs, AttentionMetadata(**metadata) if metadata else None)

    @contextmanager
    def running(self, fused=True):
        with torch.inference_mode(), vendors.fused(self.kernel if fused else None):
            yield


def on_ranks(work, folder, world_size=1, **degrees):
    """Run `work(rank)` in forked workers, whose real process groups talk over the loopback interface."""

    def worker(rank):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        store = f"file://{folder}/store"
        torch.distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size, rank)
        with set_current_vllm_config(VllmConfig()):
            parallel_state.init_distributed_environment(world_size, rank, store, rank, "gloo")
            parallel_state.initialize_model_parallel(**degrees)
            work(rank)
        torch.distributed.barrier()

    torch.multiprocessing.start_processes(worker, nprocs=world_size, start_method="fork")

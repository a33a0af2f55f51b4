"""What the plugin does on the platform that vLLM runs on. Each folder of `platforms/` has a subclass."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pkgutil import resolve_name
from typing import ClassVar

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_attn_plugin.engine.model_rules import layer_kinds
from vllm_attn_plugin.engine.record import BuiltLayer
from vllm_attn_plugin.engine.treatment import Treatment
from vllm_attn_plugin.kernels.route import Choice, get_kernel
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.models.spec import LayerSpec

# vLLM's `[blocks, kv_heads, block_size, head_size + value_size]`, or vllm-ascend's keys and values apart.
KVCache = torch.Tensor | tuple[torch.Tensor, ...] | list[torch.Tensor]

_TOKEN_MAJOR = (0, 2, 1, 3)
_ASCEND_PLATFORM = "vllm_ascend.platform.NPUPlatform"
_assumed: ContextVar[str | None] = ContextVar("assumed_platform", default=None)


class Policy:
    """A platform whose own backends `auto` leaves alone. Those that we serve override the methods."""

    # The module that defines `TorchBackend` and its like, as this platform's runner needs them.
    backends = "vllm_attn_plugin.engine.backend"
    # The names of the refusals in `problems`, and what goes wrong without each.
    refusals: ClassVar[dict[str, str]] = {}
    packages: ClassVar[tuple[str, ...]] = ("vllm",)  # whose releases our rules depend on
    has_stock_backend = True
    takes_drafters = True  # whether a kernel that is named serves a drafter's layers too

    def install_patches(self) -> None:
        """Those that this platform needs in every process. Safe to repeat."""

    def backend_path(self, kernel: str) -> str:
        return f"{self.backends}.{kernel.title()}Backend"

    def choose(self, config: VllmConfig) -> Choice:
        """What `auto` means for the whole model: the kernel of its first layer that leaves stock."""
        treatments = [self.treat(config, kind.spec) for kind in layer_kinds(config)]
        notable = sorted(treatments, key=lambda each: (each.kernel is None, not each.corrections))
        if not notable:
            return Choice(None, "this model has no dense attention layer")
        return Choice(notable[0].kernel, notable[0].reason)

    def treat(self, config: VllmConfig, spec: LayerSpec, drafter: bool = False) -> Treatment:
        """What `auto` means for one layer. It needs neither the device nor its vendor's package."""
        return Treatment(None, "auto leaves this platform to its own backends")

    def lost_with(self, config: VllmConfig, kernel: str) -> tuple[str, ...]:
        """The stock backend's features that naming this kernel costs."""
        has_graphs = self.has_stock_backend and not config.model_config.enforce_eager
        return ("full graphs",) if has_graphs and not get_kernel(kernel).replays_in_graphs else ()

    def problems(self, config: VllmConfig, choice: Choice) -> Iterator[Exception]:
        """Why this platform cannot serve the model as chosen, each with its cure."""
        yield from ()

    def layer_problems(self, config: VllmConfig, layer: BuiltLayer, backend: str) -> Iterator[Exception]:
        """As `problems`, for what shows only once a layer has the backend of this name."""
        yield from ()

    def scratch_cache(self, config: VllmConfig, shape: LayerShape, blocks: int) -> KVCache:
        """A zeroed KV cache, shaped and strided as this platform's allocator would hand it to the layer."""
        cache = config.cache_config
        size = (blocks, shape.num_kv_heads, shape.block_size or 0, shape.head_size + shape.value_size)
        order = (
            cache.get_resolved_kv_cache_layout().layer_view_order if cache.kv_cache_layout else _TOKEN_MAJOR
        )
        return torch.empty_permuted(size, order, dtype=shape.kv_dtype, device=shape.device).zero_()


def policy_for(platform: str) -> Policy:
    if platform == "cuda":
        return Policy()
    return resolve_name(f"vllm_attn_plugin.platforms.{platform}.policy.{platform.title()}Policy")()


@contextmanager
def assuming(platform: str | None) -> Iterator[None]:
    """Decide as on `platform`, with its kernels installed, whatever this host is. It is for `explain`."""
    token = _assumed.set(platform)
    try:
        yield
    finally:
        _assumed.reset(token)


def assumed_platform() -> str | None:
    return _assumed.get()


def target_device() -> torch.device:
    """The kind of device for which decisions are made. Without torch-npu, torch has no name for an NPU."""
    name = assumed_platform() or current_platform.device_type
    return torch.device("meta" if name == "ascend" else name)


def current_policy() -> Policy:
    """Our platforms name their policy in `plugin_policy`. vllm-ascend's is known by its own name."""
    if name := assumed_platform():
        return policy_for(name)
    platform = type(current_platform)
    if any(f"{base.__module__}.{base.__name__}" == _ASCEND_PLATFORM for base in platform.__mro__):
        return policy_for("ascend")
    path = getattr(platform, "plugin_policy", None)
    return resolve_name(path)() if path else Policy()

"""What the plugin knows about the platform that vLLM runs on."""

from collections.abc import Iterator
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TypeVar

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl

Backend = TypeVar("Backend")

_TOKEN_MAJOR = (0, 2, 1, 3)
_ASCEND_PLATFORM = "vllm_ascend.platform.NPUPlatform"
_ASCEND_HOST = "vllm_attn_plugin.engine.platforms.ascend.host.AscendHost"


@dataclass(frozen=True)
class Choice:
    kernel: str | None  # None leaves the layers to the engine's own backend
    reason: str  # completes "because ..."


class Host:
    """A platform whose own backends `auto` leaves alone. Those that we serve override the methods."""

    def attach(self) -> None:
        """Install what this platform needs beyond the common hooks. Safe to repeat."""

    def choose(self, config: VllmConfig) -> Choice:
        """What `auto` means for this model."""
        return Choice(None, "auto leaves this platform to its own backends")

    def problems(self, config: VllmConfig, choice: Choice) -> Iterator[Exception]:
        """Why this platform cannot serve the model as chosen, each with its cure."""
        yield from ()

    def adapt(self, backend: type[Backend]) -> type[Backend]:
        """One of our backends, with whatever else this platform's runner asks of it."""
        return backend

    def scratch_cache(
        self,
        config: VllmConfig,
        impl: AttentionImpl,
        blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """A zeroed KV cache, shaped and strided as this platform's allocator would hand it to the layer."""
        cache, shape = config.cache_config, (blocks, impl.num_kv_heads, block_size, 2 * impl.head_size)
        order = (
            cache.get_resolved_kv_cache_layout().layer_view_order if cache.kv_cache_layout else _TOKEN_MAJOR
        )
        return torch.empty_permuted(shape, order, dtype=dtype, device=device).zero_()


def current_host() -> Host:
    """Our platforms name their host in `plugin_host`. vllm-ascend's is known by its own name."""
    platform = type(current_platform)
    if any(f"{base.__module__}.{base.__name__}" == _ASCEND_PLATFORM for base in platform.__mro__):
        return resolve_name(_ASCEND_HOST)()
    path = getattr(platform, "plugin_host", None)
    return resolve_name(path)() if path else Host()

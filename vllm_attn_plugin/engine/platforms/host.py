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
        self, impl: AttentionImpl, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """A zeroed KV cache, shaped and strided as this platform's allocator would hand it to the layer."""
        shape = (blocks, block_size, impl.num_kv_heads, 2 * impl.head_size)
        return torch.zeros(shape, dtype=dtype, device=device).transpose(1, 2)


def current_host() -> Host:
    """Our platforms name their host in `plugin_host`."""
    path = getattr(type(current_platform), "plugin_host", None)
    return resolve_name(path)() if path else Host()

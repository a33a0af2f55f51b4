"""The engine's one interface to a platform. Each folder of `platforms/` has a subclass of `Policy`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_attn_plugin.engine.compat import ALLOCATOR_API
from vllm_attn_plugin.engine.layers import BuiltLayer, FusedLatent, RotaryTable, Selection
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.models.spec import LayerSpec

# vLLM's `[blocks, kv_heads, block_size, head_size + value_size]`, or vllm-ascend's keys and values apart.
KVCache = torch.Tensor | tuple[torch.Tensor, ...] | list[torch.Tensor]

_TOKEN_MAJOR = (0, 2, 1, 3)


class Policy:
    """The default policy, for a platform such as CUDA whose stock backends `auto` leaves alone."""

    backend_class = "vllm_attn_plugin.engine.backend.classes.{}Backend"  # `{}` is a kernel's name
    engine_api: ClassVar[tuple[str, ...]] = ALLOCATOR_API  # what vLLM must have, beyond `compat.ENGINE_API`
    packages: ClassVar[tuple[str, ...]] = ("vllm",)  # the packages whose releases our rules depend on
    # Packages of patches: those for every process, and those that a worker installs itself.
    patches: ClassVar[tuple[str, ...]] = ()
    worker_patches: ClassVar[tuple[str, ...]] = ()
    # This policy's names for `VLLM_ATTN_PLUGIN_SKIP`, and what goes wrong if each is skipped.
    skippable: ClassVar[dict[str, str]] = {}
    has_stock_backend = True
    probes_stock_layers = False  # whether start-up probes the layers that the plugin leaves alone
    replaces_drafters = True  # whether a kernel that the user names serves a drafter's layers too
    slot_dtype = torch.int64

    @property
    def device(self) -> torch.device:
        return torch.device(current_platform.device_type)

    def unavailable(self, kernel: str) -> str | None:
        """Why this kernel cannot run on the platform at all, or None."""
        return get_kernel(kernel).unavailable(self.device)

    def backend_path(self, kernel: str) -> str:
        return self.backend_class.format(kernel.title())

    # Selection. These methods must not need the device or its vendor's package: `explain` runs without them.

    def select(self, config: VllmConfig, spec: LayerSpec, drafter: bool = False) -> Selection:
        """The selection that `auto` makes for one layer."""
        return Selection(None, "auto leaves this platform to its own backends")

    def select_model(self, selections: Iterable[Selection]) -> Selection:
        """The model's overall selection: its first replaced layer's, or else its first mended layer's."""
        none = Selection(None, "this model has no dense attention layer")
        return min(selections, key=lambda each: (each.kernel is None, not each.mends), default=none)

    def select_latent(self, config: VllmConfig, spec: LayerSpec) -> Selection:
        """The selection for a latent layer. With a kernel, the layer is built on our latent backend."""
        return Selection(None, "this platform has latent kernels of its own")

    def fused_latent(self, config: VllmConfig) -> FusedLatent | None:
        """Set if the vendor's latent layers rotate inside their operators, and ignore any query scaling."""
        return None

    def rotary_tables(self, rotary: Any) -> list[RotaryTable]:
        """Each copy of its table that a rotary embedding keeps. Empty if we know of none."""
        table = getattr(rotary, "cos_sin_cache", None)
        return [RotaryTable(*table.chunk(2, -1))] if torch.is_tensor(table) else []

    def lost_with(self, config: VllmConfig, kernel: str) -> tuple[str, ...]:
        """The stock backend's features that naming this kernel costs."""
        has_graphs = self.has_stock_backend and not config.model_config.enforce_eager
        return ("full graphs",) if has_graphs and not get_kernel(kernel).replays_in_graphs else ()

    def takes_prompt_spans(self, config: VllmConfig) -> bool:
        """Whether the model runner can be given a whole prompt as a span."""
        return getattr(config, "use_v2_model_runner", True)

    def problems(self, config: VllmConfig, selection: Selection) -> Iterator[Exception]:
        """Yield an error, with its cure, for each reason that the model cannot be served as selected."""
        yield from ()

    def layer_problems(self, config: VllmConfig, layer: BuiltLayer, backend: str) -> Iterator[Exception]:
        """Yield an error for each reason that a layer, built on the backend `backend`, cannot be served."""
        yield from ()

    def assume_rotary_classes(self, config: VllmConfig) -> None:
        """Give vLLM's rotary embeddings the faults of the vendor's.

        `explain` calls it in a process of its own.
        """

    def assume_quantisation(self, config: VllmConfig) -> None:
        """For `explain`, raise any refusal that the vendor's reading of a quantised checkpoint brings."""

    # Stages of start-up that only some platforms hook. See `lifecycle.py`.

    def check_config(self, config: VllmConfig, vendor_check: Callable[[], None]) -> None:
        """Run the vendor's own check of the configuration, with whatever must come before and after."""
        vendor_check()

    def device_ready(self, config: VllmConfig, device: torch.device) -> None:
        """Called once a worker has its device, before it measures its memory."""

    def before_cache(self, config: VllmConfig, device: torch.device) -> None:
        """Called once a worker has its weights, before it allocates the KV cache."""

    def cache_ready(self, config: VllmConfig, device: torch.device) -> None:
        """Called once a worker has its KV cache, before the probe."""

    # For the self-check and the probe.

    def scratch_cache(self, config: VllmConfig, shape: LayerShape, blocks: int) -> KVCache:
        """A zeroed KV cache, shaped and strided as this platform's allocator would hand it to the layer."""
        cache = config.cache_config
        size = (blocks, shape.num_kv_heads, shape.block_size or 0, shape.head_size + shape.value_size)
        order = (
            cache.get_resolved_kv_cache_layout().layer_view_order if cache.kv_cache_layout else _TOKEN_MAJOR
        )
        return torch.empty_permuted(size, order, dtype=shape.kv_dtype, device=shape.device).zero_()

    def build_metadata(self, config: VllmConfig, builder: Any, layer: Any, step: dict[str, Any]) -> Any:
        """Call a layer's builder as the runner would. `step` holds fields of `CommonAttentionMetadata`."""
        return builder.build(0, instance_of(CommonAttentionMetadata, step))


def instance_of(metadata_class: type, step: dict[str, Any]) -> Any:
    """A metadata object from `step`, without the fields that this release lacks."""
    known = {field.name for field in fields(metadata_class)}
    return metadata_class(**{name: value for name, value in step.items() if name in known})


# A process has one platform. `entry_points.register` says which.
_host = Policy()


def host_policy() -> Policy:
    return _host


def set_host_policy(policy: Policy) -> None:
    global _host
    _host = policy

"""Passes the padding mask of Z-Image's and OmniGen2's blocks on to their attention."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap

_MODELS = "vllm_omni.diffusion.models"


class _WholeMasks:
    """A forward pre-hook on a model's blocks, which runs outside their compiled code.

    A block then gets the mask of the whole sequence, or None if there is no padding. Finding that out waits
    for the device, once for each mask.
    """

    def __init__(self) -> None:
        self.given: torch.Tensor | None = None
        self.whole: torch.Tensor | None = None

    def __call__(self, block: Any, args: tuple) -> tuple:
        if len(args) < 2 or args[1] is None:
            return args
        states, mask, *rest = args
        if torch.compiler.is_compiling():  # the whole model is one graph
            return states, self._unsharded(block, states, mask), *rest
        if mask is not self.given:
            whole = self._unsharded(block, states, mask)
            self.given, self.whole = mask, None if whole.all() else whole
        return states, self.whole, *rest

    def _unsharded(self, block: Any, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        from vllm_omni.diffusion.distributed.parallel_state import get_sp_group

        if not _layer_in(block)._get_active_parallel_strategy().enabled:
            return mask.bool()
        group, rows = get_sp_group(), states.shape[1]
        if mask.shape[1] == rows:  # Z-Image shards its mask too
            return group.all_gather(mask.to(torch.uint8), dim=1).bool()
        # OmniGen2 pads its sequence to equal shards, and not its mask.
        return torch.nn.functional.pad(mask.bool(), (0, rows * group.world_size - mask.shape[1]))


class _WithMask:
    """A proxy for a model's attention module, which adds `mask` to the module's call of vllm-omni's layer."""

    def __init__(self, module: Any, mask: torch.Tensor) -> None:
        self.module, self.mask = module, mask

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def attn(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata

        if args or kwargs:  # a release that passes metadata of its own
            return self.module.attn(query, key, value, *args, **kwargs)
        return self.module.attn(query, key, value, AttentionMetadata(attn_mask=self.mask))


def _attend(
    forward: Callable[..., torch.Tensor],
    module: Any,
    hidden_states: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    owner = module if attention_mask is None else _WithMask(module, attention_mask)
    return forward(owner, hidden_states, attention_mask, *args, **kwargs)


def _layer_in(block: Any) -> Any:
    """The vllm-omni attention layer inside `block`, or None if `block` is some other kind of module."""
    from vllm_omni.diffusion.attention.layer import Attention

    layers = (getattr(child, "attn", None) for child in block.children())
    return next((layer for layer in layers if isinstance(layer, Attention)), None)


def _add_hooks(init: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    init(model, *args, **kwargs)
    hook = _WholeMasks()
    for block in filter(_layer_in, model.modules()):
        block.register_forward_pre_hook(hook)


def _edit(family: str, module: ModuleType) -> None:
    wrap(member(module, f"{family}Attention"), "forward", _attend, ["hidden_states", "attention_mask"])
    wrap(member(module, f"{family}Transformer2DModel"), "__init__", _add_hooks)


PATCH = Patch(
    "diffusion_padding",
    purpose="In Z-Image, the Ming image models and OmniGen2, no token sees the padding",
    reason="Their attention accepts a padding mask and never passes it on, so a prompt's image depends on "
    "the length of its negative prompt, or of another reference image",
    scope="Those models in vllm-omni, on every platform. A batch without padding runs as before",
    exit="Once those models pass their masks on",
    edits={
        f"{_MODELS}.z_image.z_image_transformer": partial(_edit, "ZImage"),
        f"{_MODELS}.omnigen2.omnigen2_transformer": partial(_edit, "OmniGen2"),
    },
)

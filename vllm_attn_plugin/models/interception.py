"""Puts functions of ours in place of a transformers model's mask function and attention function.

This changes transformers' registries, so use it only in a process of its own.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.masking_utils import AttentionMaskInterface, eager_mask
from transformers.modeling_utils import AttentionInterface

from vllm_attn_plugin.models.weightless import CPU, META

TYPE_ARGUMENTS = ("token_type_ids", "mm_token_type_ids")
_EAGER = "eager_attention_forward"


@contextmanager
def intercepting(model: torch.nn.Module, mask: Callable, attend: Callable) -> Iterator[None]:
    """`attend` is given the model's own eager function, or None if unknown, and then its arguments."""

    def interface(registry: Any, name: str, default: Callable) -> Callable:
        return default if getattr(default, "func", None) == attend else partial(attend, default)

    AttentionMaskInterface.register("eager", mask)
    AttentionInterface.register("eager", partial(attend, None))
    AttentionInterface.get_interface = interface
    classes = {type(module) for module in model.modules()}
    files = {sys.modules[base.__module__] for cls in classes for base in cls.__mro__}
    # Older models call this function without asking the registry.
    own = {file: vars(file)[_EAGER] for file in files if _EAGER in vars(file)}
    for file, eager in own.items():
        setattr(file, _EAGER, partial(attend, eager))
    try:
        yield
    finally:
        for file, eager in own.items():
            setattr(file, _EAGER, eager)


def computed_mask(**options: Any) -> torch.Tensor:
    """The mask of eager attention, with its values, though the model has none."""
    return eager_mask(**options | {"device": CPU, "allow_is_bidirectional_skip": False})


def masks_for_generate(
    model: Any, types: dict[str, torch.Tensor], device: torch.device = META
) -> dict[str, Any]:
    """The inputs that give a model the masks of `generate`, if it has its own. `forward` may make others."""
    # vLLM pools with the generating class, less its head.
    is_headless = model.base_model is model and type(model).__module__.startswith("transformers.")
    generator = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(model.config), None) if is_headless else model
    if not (types and hasattr(generator, "create_masks_for_generate")):
        return {}
    embeddings = torch.empty(*next(iter(types.values())).shape, 1, dtype=model.dtype, device=device)
    masks = generator.create_masks_for_generate(
        model.config, embeddings, None, None, None, is_first_iteration=True, **types
    )
    return {"attention_mask": masks}

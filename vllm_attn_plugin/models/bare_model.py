"""Builds a reference model without weights, and without the parts that could fail for other reasons.

Only its attention has to run. This changes transformers' classes, so use it only in a process of its own.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, activations

from vllm_attn_plugin.models.isolation import IsolatedError
from vllm_attn_plugin.models.weightless import META, TooLongError

# Fields that no engine reads as it runs a layer, reset to harmless values. We send only token 1, so 0 is free
# for padding.
_PLAIN_FIELDS = {
    "pad_token_id": 0,
    "return_dict": True,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "chunk_size_feed_forward": 0,
    "_experts_implementation": None,
}
_FEED_FORWARD = re.compile(r"\.\d+\.(mlp|ffn|feed_forward|moe|block_sparse_moe)$")


def bare_model(model_class: Any, config: Any) -> Any:
    """Build the model on the meta device, in evaluation mode."""
    PreTrainedModel.can_generate = classmethod(lambda cls: False)  # so no sampling default is validated
    PreTrainedModel.post_init = lambda model: None  # it would initialise and tie weights
    type(activations.ACT2FN).__missing__ = lambda table, name: torch.nn.Identity
    _set_plain_fields(config)
    # "eager" is the one implementation that every model accepts. `noted_run` puts ours behind it.
    with META:
        model = model_class._from_config(config, attn_implementation="eager", dtype=torch.bfloat16).eval()
    for name, module in model.named_modules():
        if _FEED_FORWARD.search(name):
            module.forward = partial(_or_its_input, module.forward)
    return model


def _set_plain_fields(config: Any) -> None:
    for name, value in _PLAIN_FIELDS.items():
        if hasattr(config, name):
            setattr(config, name, value)
    for part in list(vars(config).values()):
        if isinstance(part, PreTrainedConfig):
            _set_plain_fields(part)


def _or_its_input(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call a feed-forward module, or if it fails return an empty tensor like its input.

    Experts often need real values or a device, and only the shape of their result matters here.
    """
    try:
        return forward(*args, **kwargs)
    except (IsolatedError, TooLongError, MemoryError):
        raise
    except Exception:
        return torch.empty_like((*args, *kwargs.values())[0])

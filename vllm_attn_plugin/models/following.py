"""Makes a reference follow the side that we take in a dispute, so that the dispute hides no other gap."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

# The disputes that show in a block's output, and whose side transformers' code cannot be made to take.
UNFOLLOWED = (
    "unread_window",
    "gemma3_long_span",
    "unread_sinks",
    "canvas_window",
    "shared_lists",
    "glm5_pairs",
    "old_rotation",
)


def follow(model: Any, disputes: Collection[str]) -> None:
    if "cohere_window" in disputes:
        model.config.get_text_config().sliding_window += 1
    for name, rule in (("longrope", _as_a_long_sequence), ("dynamic_rope", _a_token_at_a_time)):
        for module in model.modules() if name in disputes else ():
            if hasattr(module, "max_seq_len_cached"):
                module.forward = partial(rule, module.forward)


def _as_a_long_sequence(
    forward: Any, states: Any, position_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    longer = torch.cat([position_ids, torch.full_like(position_ids[..., :1], 2**30)], -1)
    return _each_table(lambda table: table[:, :-1], forward(states, longer, *args, **kwargs))


def _a_token_at_a_time(
    forward: Any, states: Any, position_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    with _disable_current_modes():  # they would make this ten times as slow
        like = torch.empty(0, dtype=states.dtype)
        steps = [forward(like, position, *args, **kwargs) for position in position_ids.split(1, -1)]
        return _each_table(lambda *tables: torch.cat(tables, 1), *steps)


def _each_table(function: Any, *results: Any) -> Any:
    """A rotary embedding gives cosines and sines, or one complex tensor."""
    return function(*results) if torch.is_tensor(results[0]) else tuple(map(function, *results))

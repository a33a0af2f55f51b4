"""The modules with which a rotation is mended. Each is plain torch, so graphs and `torch.compile` keep it."""

from typing import Any

import torch
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

from vllm_attn_plugin.models.positions.rule import (
    DynamicScaling,
    Layout,
    PositionRule,
    QueryScaling,
    sequence_lengths,
)


class DynamicAngles(torch.nn.Module):
    """The angles of a dynamically scaled rotation. No sequence's angles depend on another's."""

    frequencies: torch.Tensor

    def __init__(
        self, frequencies: tuple[float, ...], dynamic: DynamicScaling, whole_sequences: bool
    ) -> None:
        super().__init__()
        self.dynamic, self.whole_sequences = dynamic, whole_sequences
        self.register_buffer("frequencies", torch.tensor(frequencies, dtype=torch.float32), persistent=False)

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        lengths = sequence_lengths(positions) if self.whole_sequences else positions + 1
        slowdown = self.dynamic.slowdown(lengths, len(self.frequencies))
        return positions[:, None].float() * (self.frequencies * slowdown)


class WholeSequenceRotary(torch.nn.Module):
    """An encoder's rotary embedding, which scales each sequence by its own length. No table can do that."""

    def __init__(self, rule: PositionRule, dynamic: DynamicScaling) -> None:
        super().__init__()
        self.angles = DynamicAngles(rule.frequencies, dynamic, whole_sequences=True)
        self.head_size, self.rotary_dim = rule.head_size, 2 * len(rule.frequencies)
        self.is_neox_style = rule.layout is Layout.HALVES

    def forward(self, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> tuple:
        angles = self.angles(positions)
        cos, sin = angles.cos(), angles.sin()
        return self._turned(query, cos, sin), self._turned(key, cos, sin)

    def _turned(self, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        heads = states.reshape(states.shape[0], -1, self.head_size)
        turned = ApplyRotaryEmb.forward_static(heads[..., : self.rotary_dim], cos, sin, self.is_neox_style)
        return torch.cat([turned, heads[..., self.rotary_dim :]], -1).reshape(states.shape)


class TransformersRotary(torch.nn.Module):
    """Takes the place of transformers' dynamic rotary embedding, which scales by the longest in a batch."""

    def __init__(self, angles: DynamicAngles, layout: Layout) -> None:
        super().__init__()
        self.angles, self.layout = angles, layout  # of the cosines, which need not be that of the channels

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        angles = self.angles(position_ids[0])[None]
        angles = angles.repeat(1, 1, 2) if self.layout is Layout.HALVES else angles.repeat_interleave(2, -1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class MissingSteps:
    """Hooks that rotate or scale an attention layer's input, for a block whose own code leaves that out."""

    def __init__(self, place: int, rotary: Any, scaling: QueryScaling | None) -> None:
        self.place = place  # of `positions`, among the block's arguments
        self.rotary, self.scaling = rotary, scaling
        self.positions: Any = None

    def on_block(self, block: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self.positions = args[self.place] if self.place < len(args) else kwargs["positions"]

    def on_layer(self, layer: Any, args: tuple) -> tuple:
        positions, self.positions = self.positions, None
        query, key, *others = args
        if self.rotary is not None:
            query, key = self.rotary(positions, query, key)
        if self.scaling is not None:
            scales = self.scaling.at(positions if positions.dim() == 1 else positions[0])
            query = (query * scales.view(-1, *[1] * (query.dim() - 1))).to(query.dtype)
        return query, key, *others


class CacheLength:
    """Stands for transformers' cache, in a block that numbers its tokens on from that cache's length.

    The Transformers backend passes no cache, so such a block takes a token's row in the step for a position.
    """

    def __init__(self, length: int | torch.Tensor) -> None:
        self.length = length

    def get_seq_length(self, layer_idx: int = 0) -> int | torch.Tensor:
        return self.length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple:
        return keys, values

    def given_in(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A decoder layer's arguments, with this in place of a cache that is None."""
        names = [name for name in ("cache", "past_key_values") if name in kwargs and kwargs[name] is None]
        return kwargs | dict.fromkeys(names, self)


def number_by_position(decoder_layer: Any, args: tuple, kwargs: dict[str, Any]) -> tuple:
    """A hook that gives each row the cache length that, added to the row's number, makes its position."""
    positions = kwargs["position_ids"].flatten(0, -2)[0]
    rows = torch.arange(len(positions), device=positions.device)
    return args, CacheLength(positions - rows).given_in(kwargs)

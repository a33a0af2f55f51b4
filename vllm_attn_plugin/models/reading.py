"""What a model's reference code says that its attention layers see."""

from dataclasses import dataclass, replace

from vllm_attn_plugin.models.identity import Component, LayerId
from vllm_attn_plugin.models.positions.rule import PositionRule
from vllm_attn_plugin.models.spec import LayerSpec, MaskRule


@dataclass(frozen=True)
class ReferenceLayer:
    index: int | None
    spec: LayerSpec  # with all its heads. It says nothing of dtypes or the cache
    # The constant by which the model multiplies queries and keys before it attends. None where that is
    # unknown.
    input_scale: float | None = 1.0
    cross: bool = False
    dispute: str | None = None  # a name in `DISPUTES`. If set, `spec` has the rule that we follow
    slopes: tuple[float, ...] = ()  # ALiBi's, one for each head
    reach_is_known: bool = True  # if not, `spec` says nothing of a window or chunks
    spans_are_known: bool = True  # if not, `spec` says nothing of spans or a bidirectional prompt
    # Its mask is causal, but its module says otherwise, and flash attention believes the module.
    flagged_bidirectional: bool = False
    positions: PositionRule | None = None  # None where that could not be read
    indexer_positions: PositionRule | None = None

    def with_mask(self, mask: MaskRule) -> "ReferenceLayer":
        return replace(self, spec=replace(self.spec, mask=mask))


@dataclass(frozen=True)
class Reading:
    layers: tuple[ReferenceLayer, ...] = ()
    problem: str | None = None  # why no layers were read
    unfinished: bool = False  # the problem is this host's or this moment's, not the model's
    layer_count: int | None = None  # of all kinds, with attention or without
    unread_indices: frozenset[int] = frozenset()  # the layers in which no attention was seen
    prompt_type: int | None = None  # the token type that marks a bidirectional prompt, if there is one
    cache_window: int | None = None  # transformers trims its cache to this, whatever the masks are
    is_stated: bool = False  # its rules come from the configuration, since transformers has no code for it

    @property
    def masks(self) -> list[MaskRule]:
        """The mask rules of the self-attention layers."""
        return [layer.spec.mask for layer in self.layers if not layer.cross]

    def renumbered(self, engine_count: int | None) -> "Reading":
        """This reading with the engine's layer numbers, which differ if, say, each MLP counts as a layer."""
        if not (self.layer_count and engine_count) or self.layer_count == engine_count:
            return self
        stride, rest = divmod(engine_count, self.layer_count)
        layers = (
            replace(layer, index=None if rest or layer.index is None else layer.index * stride)
            for layer in self.layers
        )
        unread = frozenset(index * stride for index in self.unread_indices)
        return replace(self, layers=tuple(layers), layer_count=engine_count, unread_indices=unread)

    def counterpart(self, layer: LayerId, head_size: int, cross: bool) -> ReferenceLayer | None:
        """The reference's match for an engine's layer. None if it was not read, or several would fit."""
        if layer.component is not Component.TEXT:
            return None
        alike = [each for each in self.layers if (each.spec.head_size, each.cross) == (head_size, cross)]
        candidates = [each for each in alike if each.index in (layer.index, None)]
        # A model that runs its layers in a loop gets more of them in an engine.
        if not candidates and layer.index not in self.unread_indices:
            candidates = alike
        return candidates[0] if len({replace(each, index=None) for each in candidates}) == 1 else None

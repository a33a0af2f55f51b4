"""What a model's reference code says that its attention layers see."""

import re
from dataclasses import dataclass, replace

from vllm_attn_plugin.models.spec import LayerSpec, MaskRule


@dataclass(frozen=True)
class ReferenceLayer:
    index: int | None
    spec: LayerSpec  # with all its heads. It says nothing of dtypes or the cache
    input_scale: float = 1.0  # by which the model multiplies queries and keys before it attends
    cross: bool = False
    dispute: str | None = None  # then `spec` has the rule that we follow
    slopes: tuple[float, ...] = ()  # ALiBi's

    def with_mask(self, mask: MaskRule) -> "ReferenceLayer":
        return replace(self, spec=replace(self.spec, mask=mask))


@dataclass(frozen=True)
class Reading:
    layers: tuple[ReferenceLayer, ...] = ()
    problem: str | None = None  # why there are none

    @property
    def masks(self) -> list[MaskRule]:
        """Of self-attention."""
        return [layer.spec.mask for layer in self.layers if not layer.cross]

    def renumbered(self, own_count: int | None, engine_count: int | None) -> "Reading":
        """For an engine that counts the layers otherwise, as when each MLP is a layer of its own."""
        if not (own_count and engine_count) or own_count == engine_count:
            return self
        stride, rest = divmod(engine_count, own_count)
        layers = (
            replace(layer, index=None if rest or layer.index is None else layer.index * stride)
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers))

    def counterpart(self, name: str, head_size: int, cross: bool) -> ReferenceLayer | None:
        """The layer that an engine calls `name`, unless that is in doubt."""
        alike = [each for each in self.layers if (each.spec.head_size, each.cross) == (head_size, cross)]
        # A model that runs its layers in a loop gets more of them in an engine.
        candidates = [each for each in alike if each.index == layer_index(name)] or alike
        return candidates[0] if len({replace(each, index=None) for each in candidates}) == 1 else None


def layer_index(name: str) -> int | None:
    """The first number in a module's path."""
    return int(found[1]) if (found := re.search(r"(?:^|\.)(\d+)(?:\.|$)", name)) else None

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

    def counterpart(self, name: str, head_size: int, cross: bool) -> ReferenceLayer | None:
        """The layer that an engine calls `name`, unless that is in doubt."""
        alike = [each for each in self.layers if (each.spec.head_size, each.cross) == (head_size, cross)]
        # A model that runs its layers in a loop gets more of them in an engine.
        candidates = [each for each in alike if each.index == layer_index(name)] or alike
        return candidates[0] if len({replace(each, index=None) for each in candidates}) == 1 else None


def layer_index(name: str) -> int | None:
    """The first number in a module's path."""
    return int(found[1]) if (found := re.search(r"(?:^|\.)(\d+)(?:\.|$)", name)) else None

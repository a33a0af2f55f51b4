"""What the audit compared with the reference, what it could not read, and what it leaves to `verify`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from vllm.config import VllmConfig

from vllm_attn_plugin.engine.layers import BuiltLayer
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.models.identity import Component

POSITIONS, SECTIONS, INDEXER_POSITIONS = "positions", "M-RoPE's sections", "the indexer's positions"
_OF_EACH_LAYER = (
    *("direction", "window", "chunks", "spans", "bidirectional_prompt"),
    *("scale", "softcap", "sinks", "alibi", POSITIONS),
)


class Coverage(NamedTuple):
    compared: tuple[str, ...] = ()  # in every layer of the text model
    unread: tuple[str, ...] = ()  # the properties that the audit would compare, but could not read
    left_to_verify: tuple[str, ...] = ()  # the parts of this model that the audit never compares
    is_stated: bool = False  # see `Reading.is_stated`

    @classmethod
    def merged(cls, parts: Sequence["Coverage"]) -> "Coverage":
        compared, unread, left = (
            _distinct(name for part in parts for name in getattr(part, field)) for field in cls._fields[:3]
        )
        return cls(
            tuple(name for name in compared if name not in unread),
            unread,
            left,
            any(part.is_stated for part in parts),
        )

    @property
    def source(self) -> str:
        return (
            "its configuration, since transformers has no code for it" if self.is_stated else "its reference"
        )

    def __str__(self) -> str:
        lines = {"Compared": self.compared, "Left to `vllm-attn verify --model`": self.left_to_verify}
        return "\n".join(f"{title}: {', '.join(names)}." for title, names in lines.items() if names)


def coverage_of(config: VllmConfig, layers: Iterable[BuiltLayer]) -> Coverage:
    text = [layer for layer in layers if layer.id.component is Component.TEXT and layer.compared]
    unread = _distinct(name for layer in text for name in layer.not_compared)
    has_positions = any(layer.positions for layer in text)
    rotates = any(
        layer.reference and layer.reference.positions and layer.reference.positions.frequencies
        for layer in text
    )
    if (
        rotates and not has_positions
    ):  # also where a loader of its own built the model behind the audit's back
        unread = _distinct([*unread, POSITIONS])
    compared = [
        name for name in _OF_EACH_LAYER if name not in unread and (has_positions or name != POSITIONS)
    ]
    rules = [layer.spec.latent for layer in text if layer.spec.latent]
    has_indexer = any(rule.top_k for rule in rules)
    compared += ["top_k", "shares_list", "ratio"] * bool(rules)
    compared += [INDEXER_POSITIONS] * (has_indexer and INDEXER_POSITIONS not in unread)
    has_embeddings = bool(text) and not rotates and POSITIONS not in unread
    has_embeddings &= not any(layer.spec.scores.alibi for layer in text)
    left = (*_other_parts(config), *["position embeddings"] * has_embeddings, *["index scores"] * has_indexer)
    left = (*left, *["pooling of groups"] * any(rule.ratio for rule in rules), "projections and norms")
    return Coverage(tuple(compared) if text else (), unread, left, forecast_of(config).reading.is_stated)


def _other_parts(config: VllmConfig) -> Iterator[str]:
    model = config.model_config
    if (media := model.multimodal_config) and any(
        map(media.get_limit_per_prompt, ("image", "video", "audio"))
    ):
        yield "towers"
    if model.is_hybrid or model.is_attention_free:
        yield "linear attention"


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))

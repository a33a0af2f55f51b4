"""How a layer that the engine built differs from the model's reference, and what would cure that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isclose
from typing import Any

from vllm_attn_plugin.models.reading import ReferenceLayer
from vllm_attn_plugin.models.spec import Direction, LayerSpec

# What goes wrong without each.
MENDS = {
    "direction": "A bidirectional model runs causal, or a causal one bidirectional",
    "window": "A layer sees more or fewer keys than it was trained with",
    "chunks": "A layer sees beyond its chunk",
    "spans": "An image's tokens do not see one another",
    "span_clamp": "An image that is longer than the window is seen wrongly",
    "bidirectional_prompt": "A prompt's tokens do not see the later ones, or see them in a causal model",
    "whole_prompts": "A bidirectional prompt is cut into chunks, or reuses another's prefix",
    "scale": "Scores are scaled that the model leaves alone",
    "softcap": "Scores are not capped",
    "kv_heads": "A layer takes some of a token's keys for another token's",
}


@dataclass(frozen=True)
class Difference:
    name: str
    asked: str
    built: str
    # The fields of the layer, its mask or its scores that cure it. None where no cure is proven.
    cure: dict[str, Any] | None = None

    def __str__(self) -> str:
        return f"The model asks for {self.asked}, and vLLM builds {self.built}"

    def cured(self, spec: LayerSpec) -> LayerSpec:
        if self.name == "kv_heads":
            return replace(spec, **self.cure or {})
        if self.name in ("scale", "softcap"):
            return replace(spec, scores=replace(spec.scores, **self.cure or {}))
        spec = replace(spec, mask=replace(spec.mask, **self.cure or {}))
        if self.name != "direction":
            return spec
        cached = spec.mask.direction is Direction.CAUSAL
        mask = replace(spec.mask, spans=spec.mask.spans and cached)
        return replace(spec, mask=mask, cached=cached, kv_dtype=spec.dtype)


def differences(built: LayerSpec, reference: ReferenceLayer, max_length: int) -> list[Difference]:
    """Of the properties that are known."""
    found = [*_in_masks(built, reference.spec, max_length), *_in_scores(built, reference)]
    unknown = not_compared(built, reference)
    return [difference for difference in found if difference.name not in unknown]


def not_compared(built: LayerSpec, reference: ReferenceLayer) -> tuple[str, ...]:
    """The properties of which the reading lost track."""
    lost = () if reference.reach_is_known else ("window", "chunks")
    # Where both pass the same scale, whatever comes before it belongs to the projections.
    if reference.input_scale is None and not _same_scale(built.scores.scale, reference.spec.scores.scale):
        return (*lost, "scale")
    return lost


def _same_scale(built: float | None, asked: float | None) -> bool:
    return built is None or asked is None or isclose(built, asked, rel_tol=1e-3)


def _in_masks(built_spec: LayerSpec, asked_spec: LayerSpec, max_length: int) -> Iterator[Difference]:
    built, asked = built_spec.mask, asked_spec.mask
    sees_ahead = [mask.direction is Direction.BIDIRECTIONAL for mask in (asked, built)]
    if sees_ahead[0] != sees_ahead[1]:
        words = ["bidirectional attention" if each else "causal attention" for each in sees_ahead]
        # ALiBi defines no bias for later keys, and references and kernels each have their own.
        cure = None if asked_spec.scores.alibi else {"direction": asked.direction}
        yield Difference("direction", words[0], words[1], cure)
    elif asked.bidirectional_prompt != built.bidirectional_prompt:
        words = [
            f"a {'bidirectional' if m.bidirectional_prompt else 'causal'} prompt" for m in (asked, built)
        ]
        causal = {"direction": Direction.CAUSAL, "bidirectional_prompt": False}
        yield Difference(
            "bidirectional_prompt", words[0], words[1], causal if built.bidirectional_prompt else None
        )
    for name, field in (("window", "window"), ("chunks", "chunk")):
        sizes = [getattr(mask, field) for mask in (asked, built)]
        # One that is as long as the longest sequence hides nothing.
        if len({min(size or max_length, max_length) for size in sizes}) > 1:
            yield Difference(name, _amount(field, sizes[0]), _amount(field, sizes[1]), {field: sizes[0]})
    if asked.spans and built.spans and asked.window and asked.clamp_spans != built.clamp_spans:
        words = [
            f"spans {'clamped to' if m.clamp_spans else 'that outgrow'} the window" for m in (asked, built)
        ]
        yield Difference("span_clamp", words[0], words[1], {"clamp_spans": asked.clamp_spans})


def _in_scores(built_spec: LayerSpec, reference: ReferenceLayer) -> Iterator[Difference]:
    built, asked = built_spec.scores, reference.spec.scores
    if built.scale is not None and asked.scale is not None and reference.input_scale is not None:
        # Where the reference scales its queries first, vLLM may do likewise, or pass on the product.
        whole = asked.scale * reference.input_scale
        if not any(_same_scale(built.scale, scale) for scale in (asked.scale, whole)):
            # vLLM may apply another factor elsewhere, but would never scale scores only to undo that.
            is_dropped = asked.scale == whole == 1 and isclose(built.scale, built_spec.head_size**-0.5)
            cure = {"scale": 1.0} if is_dropped else None
            yield Difference("scale", _amount("scale", whole), _amount("scale", built.scale), cure)
    if asked.softcap != built.softcap:
        cure = {"softcap": asked.softcap} if asked.softcap else None
        yield Difference(
            "softcap", _amount("soft cap", asked.softcap), _amount("soft cap", built.softcap), cure
        )
    if asked.sinks != built.sinks:
        yield Difference(
            "sinks", "sinks" if asked.sinks else "no sinks", "sinks" if built.sinks else "no sinks"
        )
    if asked.alibi != built.alibi:
        words = ["ALiBi" if each.alibi else "no ALiBi" for each in (asked, built)]
        yield Difference("alibi", words[0], words[1])


def span_differences(built: LayerSpec, reference: ReferenceLayer) -> Iterator[Difference]:
    """For an engine in which each layer says whether it takes the model's spans."""
    if (asked := reference.spec.mask.spans) != built.mask.spans:
        words = ["image spans" if each else "no image spans" for each in (asked, built.mask.spans)]
        yield Difference("spans", words[0], words[1], {"spans": asked})


def head_differences(built: LayerSpec, reference: ReferenceLayer, ranks: int) -> Iterator[Difference]:
    """For a layer that gets its keys from the reference's own code. Other code may repeat or pad heads."""
    heads, rest = divmod(reference.spec.num_kv_heads, ranks)
    if not rest and heads != built.num_kv_heads:
        yield Difference("kv_heads", f"{heads} KV heads", str(built.num_kv_heads), {"num_kv_heads": heads})


def slope_differences(built: Sequence[float], reference: ReferenceLayer) -> Iterator[Difference]:
    """`built` is one rank's share of the heads. The reference's slopes were rounded to bfloat16."""
    if not (any(built) and (asked := reference.slopes)):  # a layer built without weights gets zeros
        return
    shares = (asked[start : start + len(built)] for start in range(0, len(asked), len(built)))
    if not any(all(map(partial(isclose, rel_tol=0.03), share, built)) for share in shares):
        words = [f"ALiBi slopes from {each[0]:.2g} to {each[-1]:.2g}" for each in (asked, built)]
        yield Difference("alibi", words[0], words[1])


def _amount(noun: str, value: float | None) -> str:
    return f"no {noun}" if value is None else f"a {noun} of {value:g}"

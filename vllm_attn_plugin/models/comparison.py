"""How a layer that the engine built differs from the model's reference, and what would mend that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import isclose
from typing import Any

from vllm_attn_plugin.models.reading import ReferenceLayer
from vllm_attn_plugin.models.spec import Direction, LayerSpec
from vllm_attn_plugin.visibility.latent import MLA

# What goes wrong if each mend is skipped.
MENDS = {
    "direction": "A bidirectional model runs causal, or a causal one bidirectional",
    "window": "A layer sees more or fewer keys than it was trained with",
    "chunks": "A layer sees beyond its chunk",
    "spans": "An image's tokens do not see one another",
    "span_clamp": "An image that is longer than the window is seen wrongly",
    "bidirectional_prompt": "A prompt's tokens do not see the later ones, or see them in a causal model",
    "whole_prompts": "A bidirectional prompt is cut into chunks, or reuses another's prefix",
    "scale": "Scores are scaled, though the model does not scale them, or lack YaRN's factor",
    "softcap": "Scores are not capped",
    "rotation": "Queries and keys are rotated otherwise than in training, or a far position ends the server",
    "indexer_rotation": "An indexer rotates otherwise than in training, and so chooses other keys",
    "query_scaling": "Far queries are not scaled as in training",
    "kv_heads": "A layer mistakes some of one token's keys for another token's",
}


# The name under which a field's mismatch, mend or missing comparison is reported. Other fields use their own.
_NAMES = {"mask.chunk": "chunks", "mask.clamp_spans": "span_clamp", "num_kv_heads": "kv_heads"}


@dataclass(frozen=True)
class Mismatch:
    field: str  # of `LayerSpec`, as `with_fields` names it, or a property of positions
    asked: str  # `asked` and `built` are in words
    built: str
    mend: dict[str, Any] | None = None  # for `with_fields`. None where no mend is proven

    @property
    def name(self) -> str:
        return _NAMES.get(self.field, self.field.rpartition(".")[2])

    def __str__(self) -> str:
        return f"The model asks for {self.asked}, and vLLM builds {self.built}"

    def mended(self, spec: LayerSpec) -> LayerSpec:
        return spec.with_fields(self.mend or {})


def mismatches(built: LayerSpec, reference: ReferenceLayer, max_length: int) -> list[Mismatch]:
    """The mismatches in masks and score options, apart from properties that were `not_compared`."""
    found = [*_in_masks(built, reference.spec, max_length), *_in_scores(built, reference)]
    unknown = not_compared(built, reference)
    return [mismatch for mismatch in found if mismatch.name not in unknown]


def not_compared(built: LayerSpec, reference: ReferenceLayer) -> tuple[str, ...]:
    """The names of the properties that could not be read from the reference."""
    lost: tuple[str, ...] = () if reference.reach_is_known else ("window", "chunks")
    lost += () if reference.spans_are_known else ("spans", "bidirectional_prompt")
    # If both pass the same scale, an unknown earlier factor belongs to the projections, and does not matter.
    if reference.input_scale is None and not _same_scale(built.scores.scale, reference.spec.scores.scale):
        return (*lost, "scale")
    return lost


def _same_scale(built: float | None, asked: float | None) -> bool:
    return built is None or asked is None or isclose(built, asked, rel_tol=1e-3)


def _in_masks(built_spec: LayerSpec, asked_spec: LayerSpec, max_length: int) -> Iterator[Mismatch]:
    built, asked = built_spec.mask, asked_spec.mask
    sees_ahead = [mask.direction is Direction.BIDIRECTIONAL for mask in (asked, built)]
    if sees_ahead[0] != sees_ahead[1]:
        words = ["bidirectional attention" if each else "causal attention" for each in sees_ahead]
        mend = {"mask.direction": asked.direction, "cached": not sees_ahead[0], "kv_dtype": built_spec.dtype}
        mend |= {"mask.spans": False} if sees_ahead[0] else {}
        # ALiBi defines no bias for later keys, and references and kernels each have their own.
        yield Mismatch("mask.direction", words[0], words[1], None if asked_spec.scores.alibi else mend)
    elif asked.bidirectional_prompt != built.bidirectional_prompt:
        words = [
            f"a {'bidirectional' if m.bidirectional_prompt else 'causal'} prompt" for m in (asked, built)
        ]
        causal = {"mask.direction": Direction.CAUSAL, "mask.bidirectional_prompt": False}
        yield Mismatch(
            "mask.bidirectional_prompt", words[0], words[1], causal if built.bidirectional_prompt else None
        )
    for noun in ("window", "chunk"):
        sizes = [getattr(mask, noun) for mask in (asked, built)]
        # A window or chunk that is as long as the longest sequence hides nothing.
        if len({min(size or max_length, max_length) for size in sizes}) > 1:
            yield _mendable(f"mask.{noun}", sizes[0], [_amount(noun, size) for size in sizes])
    if asked.spans and built.spans and asked.window and asked.clamp_spans != built.clamp_spans:
        words = [
            f"spans {'clamped to' if m.clamp_spans else 'that outgrow'} the window" for m in (asked, built)
        ]
        yield _mendable("mask.clamp_spans", asked.clamp_spans, words)


def _in_scores(built_spec: LayerSpec, reference: ReferenceLayer) -> Iterator[Mismatch]:
    built, asked = built_spec.scores, reference.spec.scores
    if built.scale is not None and asked.scale is not None and reference.input_scale is not None:
        # Where the reference scales its queries first, vLLM may do likewise, or pass on the product.
        whole = asked.scale * reference.input_scale
        if not any(_same_scale(built.scale, scale) for scale in (asked.scale, whole)):
            # Mend only where the model does not scale at all. Any other factor vLLM may apply elsewhere, but
            # it would never scale scores only to undo that.
            is_dropped = asked.scale == whole == 1 and isclose(built.scale, built_spec.head_size**-0.5)
            mend = {"scores.scale": 1.0} if is_dropped else None
            yield Mismatch("scores.scale", _amount("scale", whole), _amount("scale", built.scale), mend)
    if asked.softcap != built.softcap:
        words = [_amount("soft cap", each.softcap) for each in (asked, built)]
        mend = {"scores.softcap": asked.softcap} if asked.softcap else None
        yield Mismatch("scores.softcap", words[0], words[1], mend)
    for field, noun in (("sinks", "sinks"), ("alibi", "ALiBi")):
        words = [noun if getattr(each, field) else f"no {noun}" for each in (asked, built)]
        if words[0] != words[1]:
            yield Mismatch(f"scores.{field}", words[0], words[1])


def latent_mismatches(built: LayerSpec, reference: ReferenceLayer, max_length: int) -> Iterator[Mismatch]:
    asked, own = reference.spec.latent or MLA, built.latent or MLA
    most = max_length // (asked.ratio or 1)  # a choice of this many is no choice
    differs = {
        "ratio": asked.ratio != own.ratio,
        "top_k": min(asked.top_k or most, most) != min(own.top_k or most, most),
        "shares_list": asked.shares_list != own.shares_list,
    }
    if field := next((field for field in differs if differs[field]), None):
        yield Mismatch(f"latent.{field}", f"attention that is {asked}", f"one that is {own}")


def span_mismatches(built: LayerSpec, reference: ReferenceLayer) -> Iterator[Mismatch]:
    """Yield a mismatch if only one side has spans. Only from vLLM 0.36 does each layer decide that itself."""
    if (asked := reference.spec.mask.spans) != built.mask.spans:
        words = ["image spans" if each else "no image spans" for each in (asked, built.mask.spans)]
        yield _mendable("mask.spans", asked, words)


def head_mismatches(built: LayerSpec, reference: ReferenceLayer, ranks: int) -> Iterator[Mismatch]:
    """Yield a mismatch in the number of KV heads.

    Use it only on the Transformers backend: vLLM's own code may repeat or pad heads.
    """
    heads, rest = divmod(reference.spec.num_kv_heads, ranks)
    if not rest and heads != built.num_kv_heads:
        yield _mendable("num_kv_heads", heads, [f"{heads} KV heads", str(built.num_kv_heads)])


def slope_mismatches(built: Sequence[float], reference: ReferenceLayer) -> Iterator[Mismatch]:
    """Yield a mismatch if one rank's ALiBi slopes are not the reference's, which were rounded to bfloat16."""
    if not (any(built) and (asked := reference.slopes)):  # a layer built without weights gets zeros
        return
    shares = (asked[start : start + len(built)] for start in range(0, len(asked), len(built)))
    if not any(all(map(partial(isclose, rel_tol=0.03), share, built)) for share in shares):
        words = [f"ALiBi slopes from {each[0]:.2g} to {each[-1]:.2g}" for each in (asked, built)]
        yield Mismatch("scores.alibi", words[0], words[1])


def _mendable(field: str, asked: Any, words: list[str]) -> Mismatch:
    """A mismatch that is mended by giving its field the reference's value."""
    return Mismatch(field, words[0], words[1], {field: asked})


def _amount(noun: str, value: float | None) -> str:
    return f"no {noun}" if value is None else f"a {noun} of {value:g}"

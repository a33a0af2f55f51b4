"""A layer's rule, drawn on a few tokens."""

from typing import Any

import torch

from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.visibility.features import Feature
from vllm_attn_plugin.visibility.reference import dense_mask
from vllm_attn_plugin.visibility.rule import Visibility

# The drawing uses these small sizes in place of the model's own.
TOKENS, WINDOW, CHUNK, IMAGE, PROMPT = 12, 4, 4, (3, 9), 3


def grids(spec: LayerSpec) -> dict[str, list[str]]:
    """The drawings of a layer's rule, by caption: one for each direction that it runs in."""
    mask, features, notes = spec.mask, spec.features, []
    options: dict[str, Any] = {"clamp_spans": mask.clamp_spans}
    if mask.window is not None:
        options["window"] = min(mask.window, WINDOW)
        notes.append(f"a window of {options['window']}")
    if mask.bidirectional_prompt:
        options["spans"], features = [(0, PROMPT)], frozenset([Feature.CAUSAL])
    elif mask.spans:
        options["spans"] = [IMAGE]
        notes.append(f"an image at {IMAGE[0]}..{IMAGE[1] - 1}")
    if mask.keeps_prompt:
        options["prefix"] = PROMPT
    if mask.keeps_prompt or mask.bidirectional_prompt:
        notes.append(f"a prompt of {PROMPT}")
    if mask.chunk:
        notes.append(f"chunks of {CHUNK}")
    rows = TOKENS // 3 if spec.cached and Feature.CAUSAL not in features else TOKENS  # cross attention
    drawn = f", drawn with {' and '.join(notes)}" if notes else ""
    return {
        f"{feature.name.lower()}{drawn}": _grid(
            Visibility(rows, TOKENS, causal=feature is Feature.CAUSAL, **options), bool(mask.chunk)
        )
        for feature in (Feature.CAUSAL, Feature.BIDIRECTIONAL)
        if feature in features
    }


def _grid(rule: Visibility, in_chunks: bool) -> list[str]:
    seen = dense_mask(rule)
    if in_chunks:
        chunks = torch.arange(TOKENS) // CHUNK
        seen = seen & (chunks[:, None] == chunks)
    return ["".join("#" if key else "." for key in row) for row in seen.tolist()]

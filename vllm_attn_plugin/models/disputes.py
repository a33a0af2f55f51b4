"""Where vLLM and transformers disagree, and we follow vLLM.

The "Disputes" section of docs/model-rules.md gives the sources.
"""

from dataclasses import replace
from typing import Any

import transformers
from packaging.version import Version

from vllm_attn_plugin.models.findings import Finding, Outcome
from vllm_attn_plugin.models.positions.rule import Layout
from vllm_attn_plugin.models.reading import ReferenceLayer

# Model types of the text model's configuration. They are listed because no code can tell which side is right.
_ONE_KEY_WIDER = ("cohere2", "cohere2_moe")
_UNCLAMPED = ("gemma3_text",)
# The earliest release of transformers that we have seen rotate each of these rightly.
MISROTATED_BEFORE = {"minimax_m2": "5.19", "olmo3": "5.19", "cohere_compass_text": "5.21", "hy_v4": "5.25"}
OLD_ROTATION = "old_rotation"

DISPUTES = {
    "cohere_window": "vLLM's window is one key wider than transformers', to match how Cohere trained it",
    "gemma3_long_span": "vLLM keeps an image that is longer than the window whole; transformers clamps it",
    "canvas_window": "In vLLM a canvas token sees only its window; in transformers, the whole canvas",
    "longrope": "LongRoPE has other factors for sequences of up to {length} tokens. vLLM gives every "
    "request the "
    "long ones, since cached keys cannot change. With --max-model-len {length} it uses the short ones",
    "dynamic_rope": "Beyond {length} tokens, transformers rotates by how much of a sequence it is "
    "given at once. "
    "Here each position is rotated as when it decodes one token at a time. For longer prompts, a static "
    "scaling such as YaRN answers better",
    "unread_window": "vLLM applies the checkpoint's window. In transformers, only the cache does",
    "shared_lists": "The configuration lets layers share an indexer's choice, which vLLM honours and "
    "transformers never reads for this model",
    "glm5_pairs": "GLM-5 rotates in pairs, as its checkpoints say. This old transformers rotates in halves",
    OLD_ROTATION: "This old transformers rotates the model otherwise than later ones do, so its positions "
    "are not compared",
    "unread_sinks": "The checkpoint turns sinks off, which vLLM honours and transformers never reads",
    "bidirectional_flag": "The checkpoint asks for bidirectional attention. vLLM generates causally, as "
    "transformers' eager attention does; its flash attention lets a prompt see ahead",
}


def dispute(name: str, **values: Any) -> Finding:
    return Finding(name, Outcome.DISPUTED, DISPUTES[name].format(**values))


def as_we_follow(text_config: Any, layer: ReferenceLayer, vllms_own_code: bool) -> ReferenceLayer:
    """`layer` with the rule that we follow, and the dispute if that makes a difference."""
    spec, mask, model_type = layer.spec, layer.spec.mask, text_config.model_type
    if layer.flagged_bidirectional:
        return replace(layer, dispute="bidirectional_flag")
    if model_type in _ONE_KEY_WIDER and mask.window and vllms_own_code:
        return replace(layer.with_mask(replace(mask, window=mask.window + 1)), dispute="cohere_window")
    if model_type in _UNCLAMPED and mask.clamp_spans and mask.window:
        name = "gemma3_long_span" if mask.longest_span > mask.window else None
        return replace(layer.with_mask(replace(mask, clamp_spans=False)), dispute=name)
    if model_type == "glm_moe_dsa" and layer.positions and layer.positions.layout is Layout.HALVES:
        rules = (layer.positions, layer.indexer_positions)
        own, of_indexer = (rule and replace(rule, layout=Layout.PAIRS) for rule in rules)
        return replace(layer, positions=own, indexer_positions=of_indexer, dispute="glm5_pairs")
    if _is_misrotated(text_config, layer):
        return replace(layer, positions=None, indexer_positions=None, dispute=OLD_ROTATION)
    if spec.scores.sinks and getattr(text_config, "attention_sinks", None) is False:
        spec = replace(spec, scores=replace(spec.scores, sinks=False))
        return replace(layer, spec=spec, dispute="unread_sinks")
    return layer


def _is_misrotated(text_config: Any, layer: ReferenceLayer) -> bool:
    model_type = text_config.model_type
    if not layer.positions or Version(transformers.__version__) >= Version(
        MISROTATED_BEFORE.get(model_type, "0")
    ):
        return False
    if model_type == "olmo3":  # it scales the sliding layers too
        return bool(layer.spec.mask.window) and text_config.rope_parameters.get("rope_type") != "default"
    if model_type == "minimax_m2":  # it rotates the whole head
        return getattr(text_config, "rotary_dim", None) not in (None, 2 * len(layer.positions.frequencies))
    return True

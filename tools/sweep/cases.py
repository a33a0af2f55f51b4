"""The architectures that vLLM and transformers share, and the attention options to try on each."""

from dataclasses import dataclass, field, replace

import transformers
from vllm.model_executor.models import registry

from tools.sweep import images, rotations
from tools.sweep.configs import MAX_TOKENS, WINDOW, fields, language_config, tiny_config

# An architecture in two of vLLM's lists gets the later task.
TASKS = {
    "_TRANSFORMERS_SUPPORTED_MODELS": "generate",
    "_EMBEDDING_MODELS": "token_embed",
    "_LATE_INTERACTION_MODELS": "token_embed",
    "_TOKEN_CLASSIFICATION_MODELS": "token_classify",
    "_SEQUENCE_CLASSIFICATION_MODELS": "classify",
    "_MULTIMODAL_MODELS": "generate",
    "_TEXT_GENERATION_MODELS": "generate",
}
# Each is tried on every config that has the field, with another value.
OPTIONS = {
    "is_decoder": ("is_decoder", True),
    "unscaled": ("scale_attn_weights", False),
    "layer_scale": ("scale_attn_by_inverse_layer_idx", True),
    "soft_cap": ("attn_logit_softcapping", 2.0),
    "alibi": ("alibi", True),
    "temperature": ("floor_scale", 8),
    "no_prefix_lm": ("prefix_lm", False),
    "rope_halves": ("rope_interleave", False),
}
FULL, SLIDING = "full_attention", "sliding_attention"
# A config may carry a window that its model's code never reads. vLLM treats all models alike here.
STRAY_WINDOW = ("LlamaForCausalLM", "GraniteForCausalLM", "GPT2LMHeadModel", "BertModel")
WINDOW_DECIDES_ROTATION = ("Exaone4ForCausalLM", "Exaone4_5_ForConditionalGeneration", "Kolibri1ForCausalLM")
LOCAL = ("sliding_window", "attention_chunk_size")
STRAY_CAP = ("LlamaForCausalLM", "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
# Each field that the audit reads is overridden on every config that uses it, with this value.
OVERRIDES = {
    **dict.fromkeys(["sliding_window", "sliding_window_size", "local_attention"], WINDOW // 2),
    "attention_chunk_size": WINDOW,
    "attn_logit_softcapping": None,
    "query_pre_attn_scalar": 50,
    "attention_multiplier": 0.15,
}
# `architectures` names another class than the auto class picks, under these fields.
OTHER_CLASSES = {
    "MistralForCausalLM": {
        "ministral_layout": {"num_hidden_layers": 4, "layer_types": [FULL, SLIDING, SLIDING, SLIDING]},
        "as_llama": {"model_type": "llama", "sliding_window": None},
    },
    "LlamaForCausalLM": {
        "as_mistral": {"model_type": "mistral", "sliding_window": WINDOW},
        "as_ministral": {"model_type": "ministral", "sliding_window": WINDOW, "layer_types": [SLIDING, FULL]},
    },
}


@dataclass(frozen=True)
class Case:
    architecture: str
    variant: str
    task: str
    changes: dict = field(default_factory=dict)  # to the model's config
    options: dict = field(default_factory=dict)  # for the engine
    form: str = "current"  # of its `config.json`: see `publishing.py`
    typed: dict = field(default_factory=dict)  # into that file, by its publisher
    overrides: dict = field(default_factory=dict)  # by the user
    is_alone: bool = False  # its mends and refusals are skipped

    @property
    def name(self):
        return f"{self.architecture}:{self.variant}"

    @property
    def is_verified(self):
        """Whether `verify`'s comparison of blocks and answers runs on it too."""
        variants = (
            "default",
            "bfloat16",
            "images",
            "transformers_impl",
            "pooling",
            "rope_dynamic",
            "rope_longrope",
        )
        return self.variant in variants and not self.is_alone

    @property
    def needs_default(self):
        """Whether it can only fail in the same way if the default case cannot be compared."""
        return self.variant not in ("default", "images", "transformers_impl")


def architectures():
    """Each shared architecture's task. Speech encoder-decoders take no text-only input, and are left out."""
    known = set(dir(transformers))
    tasks = {
        name: task for group, task in TASKS.items() for name in getattr(registry, group) if name in known
    }
    return {
        name: _task(name, task)
        for name, task in sorted(tasks.items())
        if not name.startswith(("Whisper", "Canary", "CohereAsr"))
    }


def _task(architecture, listed):
    if architecture.endswith("Model") and not architecture.endswith("HeadModel"):
        return "token_embed"
    return "token_classify" if architecture == "BertForMaskedLM" else listed


def cases_of(architecture, task):
    yield Case(architecture, "default", task)
    yield Case(architecture, "bfloat16", task, options={"dtype": "bfloat16"})
    if architecture in images.MODELS:
        yield Case(architecture, "images", task)
    try:
        config = tiny_config(architecture)
    except Exception:  # the default case reports it
        return
    if architecture.startswith("PaliGemma"):
        yield Case(architecture, "pooling", "token_embed")
    elif not architecture.startswith("ColPali"):  # their prompts are bidirectional whatever the options
        values = fields(language_config(config))
        variants = list(_text_variants(architecture, task, values))
        yield from variants
        yield from _published(Case(architecture, "default", task), variants)
        yield from _overridden(Case(architecture, "default", task), variants, vars(language_config(config)))
    if architecture in rotations.FAMILIES:
        for variant, changes in rotations.variants(language_config(config)):
            yield Case(architecture, variant, task, changes)
    if architecture in WINDOW_DECIDES_ROTATION:
        yield Case(
            architecture,
            "window_disabled",
            task,
            {"sliding_window": MAX_TOKENS},
            {"disable_sliding_window": True},
        )


def _text_variants(architecture, task, values):
    window = {"sliding_window": WINDOW}
    if "use_sliding_window" in values:
        window |= {"use_sliding_window": True, "max_window_layers": 1}
    if not values.get("sliding_window", WINDOW):  # it has the field, and leaves it off
        yield Case(architecture, "window", task, window)
    for name, (option, value) in OPTIONS.items():
        if values.get(option, value) != value:
            yield Case(architecture, name, task, {option: value})
    kinds = values.get("layer_types") or []
    if "sliding_window" in values and kinds and set(kinds) <= {FULL, SLIDING}:
        changes = window | {"layer_types": _rearranged(kinds)}
        if architecture.startswith("MiMoV2"):  # vLLM reads this instead
            changes["hybrid_layer_pattern"] = [int(kind == SLIDING) for kind in changes["layer_types"]]
        yield Case(architecture, "layer_types", task, changes)
    if architecture in STRAY_WINDOW:
        yield Case(architecture, "stray_window", task, window)
    if architecture in STRAY_CAP:
        yield Case(architecture, "stray_cap", task, {"attn_logit_softcapping": 2.0})
    if architecture in ("GemmaForCausalLM", "Gemma2ForCausalLM"):
        yield Case(architecture, "bidirectional_flag", task, {"use_bidirectional_attention": True})
    if "use_bidirectional_attention" in values:
        both_ways = "all" if "Gemma4" in architecture else True
        yield Case(architecture, "bidirectional", "token_embed", {"use_bidirectional_attention": both_ways})
    if task == "generate" or architecture in ("Gemma2Model", "LlamaModel", "MistralModel", "Qwen2Model"):
        yield Case(architecture, "not_causal", "token_embed", {"is_causal": False})
        if architecture in registry._TEXT_GENERATION_MODELS and any(map(values.get, LOCAL)):
            dense = {"moe_layers": []} if "moe_layers" in values else {}  # it cannot load Llama 4's experts
            yield Case(architecture, "transformers_impl", task, dense, {"model_impl": "transformers"})


def _published(default, variants):
    windowed = next((case for case in variants if case.variant == "window"), default)
    yield replace(windowed, variant="legacy_keys", form="legacy")
    yield replace(default, variant="nulls", form="nulls")
    for variant, typed in OTHER_CLASSES.get(default.architecture, {}).items():
        yield replace(default, variant=variant, typed=typed)


def _overridden(default, variants, values):
    """The checkpoint leaves out what transformers derives, so that an override has to reach that too."""
    plain = replace(default, form="underived")
    for name, value in OVERRIDES.items():
        if values.get(name):
            yield replace(plain, variant=f"set_{name}", overrides={name: value})
    for case in variants:
        # Every model takes `is_causal`. It is its effect on windows that an override could lose.
        is_common = case.variant == "not_causal" and not any(map(values.get, LOCAL))
        if not (case.options or case.variant.startswith("stray") or is_common):
            yield replace(plain, variant=f"set_{case.variant}", task=case.task, overrides=case.changes)
        if case.variant == "window":
            off = (
                {"use_sliding_window": False} if "use_sliding_window" in values else {"sliding_window": None}
            )
            yield replace(plain, variant="unset_window", changes=case.changes, overrides=off)
        if case.variant == "window" and "max_window_layers" in values:
            changes = case.changes | {"max_window_layers": 0}
            yield replace(plain, variant="unset_every_window", changes=changes, overrides=off)
            yield replace(
                plain, variant="set_max_window_layers", changes=changes, overrides={"max_window_layers": 1}
            )


def _rearranged(kinds):
    """Both kinds of layer, in an order that an engine could not guess."""
    first = FULL if kinds[0] == SLIDING else SLIDING
    return [first, *kinds[1:]] if kinds[0] in kinds[1:] else [first, *kinds[1:-1], kinds[0]]

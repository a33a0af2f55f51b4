"""A `config.json` as publishers save it, which is seldom as this release of transformers would."""

import json

import transformers

from tools.sweep.configs import language_config

# What older releases wrote, or people type, for an option that is off.
NULLS = ("rope_scaling", "pad_token_id", "attn_logit_softcapping", "attention_chunk_size", "sliding_window")


def text_path(config):
    """The keys that lead to the language model's own fields."""
    text = language_config(config)
    for name, part in vars(config).items():
        if isinstance(part, transformers.PreTrainedConfig) and language_config(part) is text:
            return [name, *text_path(part)]
    return []


def nested(path, fields):
    return {path[0]: nested(path[1:], fields)} if path else fields


def saved(config, form, changes):
    """`config` in one of `FORMS`, with `changes` typed into its language model's fields."""
    fields = text = json.loads(config.to_json_string())
    for name in text_path(config):
        text = text[name]
    FORMS[form](text, language_config(config))
    text.update(changes)
    return fields


def _without_derived_fields(text, config):
    rest = {name: value for name, value in text.items() if name != "layer_types"}
    try:
        is_derived = type(config)(**json.loads(json.dumps(rest))).layer_types == text["layer_types"]
    except Exception:  # it has none, or cannot do without them
        return
    if is_derived:
        del text["layer_types"]


def _with_legacy_keys(text, config):
    _without_derived_fields(text, config)
    text["torch_dtype"] = text.pop("dtype", "float32")
    if "rope_theta" in (text.get("rope_parameters") or {}):
        rope = text.pop("rope_parameters")
        text |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        rope["type"] = rope.pop("rope_type")
        text["rope_scaling"] = None if set(rope) == {"type"} else rope


def _with_nulls(text, config):
    text |= {name: None for name in NULLS if text.get(name) is None}
    if "rope_parameters" in text:  # whose older name this is
        del text["rope_scaling"]


FORMS = {
    "current": lambda text, config: None,
    "underived": _without_derived_fields,
    "legacy": _with_legacy_keys,
    "nulls": _with_nulls,
}

"""Builds a model from its code in transformers, and reads its layers' rules from a run or two.

It changes transformers' registries, so it runs only in a process of its own.
"""

import inspect
import sys
import warnings
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from vllm_attn_plugin.models.isolation import IsolatedError
from vllm_attn_plugin.models.mask_reading import TOKEN_TYPES, Predicate, text_rule, with_token_types
from vllm_attn_plugin.models.noted_run import noted_run
from vllm_attn_plugin.models.reading import Reading, ReferenceLayer
from vllm_attn_plugin.models.spec import Direction, MaskRule
from vllm_attn_plugin.models.weightless import META

# Masks are read on a sequence within these lengths. A longer window or chunk is read as none.
_SHORTEST, _LONGEST = 2**16, 2**20
_TYPE_ARGUMENTS = ("token_type_ids", "mm_token_type_ids")


def trace(config: Any, architecture: str | None, trust_remote_code: bool, max_length: int) -> Reading:
    torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    length = min(max(max_length, _SHORTEST), _LONGEST)
    own_config, model_class = _model_class(config, architecture, trust_remote_code)
    reading = _read_whole_or_text(model_class, own_config, trust_remote_code, length)
    counts = [getattr(each.get_text_config(), "num_hidden_layers", None) for each in (own_config, config)]
    return reading.renumbered(*counts)


def _read_whole_or_text(model_class: Any, config: Any, trust_remote_code: bool, length: int) -> Reading:
    text_config = config.get_text_config()
    if getattr(config, "is_causal", True) is False:  # vLLM takes this from either configuration
        text_config.is_causal = False
    _restore_rope_by_layer_type(text_config)
    try:
        return _read(_build(model_class, config, trust_remote_code), length)
    except IsolatedError:
        raise
    except Exception:
        if text_config is config:
            raise
    # Some models cannot run without an image, or a package that only their towers need.
    return _read(_build(_text_class(model_class, text_config), text_config, trust_remote_code), length)


def _model_class(config: Any, architecture: str | None, trust_remote_code: bool) -> tuple[Any, Any]:
    remote = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
    if remote and trust_remote_code:
        return config, getattr(transformers, remote[0])
    if type(config) is transformers.PreTrainedConfig:  # a class's defaults would fill what it leaves out
        raise IsolatedError("the checkpoint is not in transformers' format")
    model_class = getattr(transformers, architecture or "", None)
    if model_class is None or config.model_type not in CONFIG_MAPPING_NAMES:
        lack = "--trust-remote-code is off" if remote else "the checkpoint brings no code"
        raise IsolatedError(f"transformers has no {architecture}, and {lack}")
    own_class = getattr(transformers, CONFIG_MAPPING_NAMES[config.model_type])
    return config if isinstance(config, own_class) else _converted(config, own_class), model_class


def _converted(config: Any, own_class: Any) -> Any:
    """vLLM reads some checkpoints into classes of its own, whose extra fields are None unless stated."""
    known = inspect.signature(own_class.__init__).parameters
    values = config.to_dict().items()
    return own_class.from_dict({name: value for name, value in values if value is not None or name in known})


def _restore_rope_by_layer_type(text_config: Any) -> None:
    """vLLM drops a layer type's entry if it is None, or keeps one for all. The reference looks each up."""
    rope = getattr(text_config, "rope_parameters", None)
    layer_types = getattr(text_config, "layer_types", None)
    if not (rope and layer_types):
        return
    if set(rope) <= set(layer_types):
        text_config.rope_parameters = dict.fromkeys(layer_types) | rope
    elif "rope_type" in rope and _has_rope_by_layer_type(type(text_config)):
        text_config.rope_parameters = dict.fromkeys(layer_types, rope)


def _has_rope_by_layer_type(config_class: type) -> bool:
    try:
        default = config_class()
        return set(default.layer_types) <= set(default.rope_parameters)
    except Exception:  # it has no defaults for these
        return False


def _text_class(model_class: Any, text_config: Any) -> Any:
    siblings = vars(sys.modules[model_class.__module__]).items()
    named = (each for name, each in siblings if name.endswith("TextModel"))
    return next((each for each in named if each.config_class is type(text_config)), transformers.AutoModel)


def _build(model_class: Any, config: Any, trust_remote_code: bool) -> Any:
    # "eager" is the one implementation that every model accepts. `noted_run` puts ours behind it.
    options = {"attn_implementation": "eager", "dtype": torch.bfloat16}
    with META:
        if issubclass(model_class, transformers.PreTrainedModel):
            return model_class._from_config(config, **options).eval()
        return model_class.from_config(config, trust_remote_code=trust_remote_code, **options).eval()


def _read(model: Any, length: int) -> Reading:
    parameters = inspect.signature(model.base_model.forward).parameters
    arguments = [name for name in _TYPE_ARGUMENTS if name in parameters]
    try:
        layers = _text_layers(model, length)
    except RuntimeError:
        if not arguments:
            raise
        # Given no types, transformers 5.5's PaliGemma makes some that have no values. Its text has type 1.
        ones = torch.ones(1, len(TOKEN_TYPES), dtype=torch.long)
        layers = _text_layers(model, length, **dict.fromkeys(arguments, ones))
    # Images and prompts show only in a second run, in which tokens have types.
    if arguments:
        typed = noted_run(model, **dict.fromkeys(arguments, torch.tensor([TOKEN_TYPES])))
        has_images = _has_images(model)
        layers = [
            layer.with_mask(with_token_types(layer.spec.mask, predicate, has_images)) if predicate else layer
            for layer, (_, predicate) in zip(layers, typed, strict=True)
        ]
    return Reading(tuple(layers))


def _text_layers(model: Any, length: int, **types: torch.Tensor) -> list[ReferenceLayer]:
    found = noted_run(model, **types)
    predicates = {predicate for layer, predicate in found if predicate and not layer.cross}
    rules: dict[Predicate | None, MaskRule] = {
        predicate: text_rule(predicate, length) for predicate in predicates
    }
    return [_under(model, layer, rules.get(predicate, layer.spec.mask)) for layer, predicate in found]


def _under(model: Any, layer: ReferenceLayer, rule: MaskRule) -> ReferenceLayer:
    """A module can call itself bidirectional under a causal mask. Flash attention believes the module."""
    disagree = (layer.spec.mask.direction, rule.direction) == (Direction.BIDIRECTIONAL, Direction.CAUSAL)
    if disagree and getattr(model, "_supports_flash_attn", False) and not _has_images(model):
        rule = replace(rule, bidirectional_prompt=True)
    return layer.with_mask(rule)


def _has_images(model: Any) -> bool:
    return getattr(model.config, "vision_config", None) is not None

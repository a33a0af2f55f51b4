"""Runs a model's code from transformers, and notes what each attention layer is given.

It changes transformers' registries, so it runs only in a process of its own.
"""

import inspect
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from vllm_attn_plugin.models.isolation import IsolatedError
from vllm_attn_plugin.models.mask_reading import TOKEN_TYPES, Predicate, text_rule, with_token_types
from vllm_attn_plugin.models.reading import Reading, ReferenceLayer, layer_index
from vllm_attn_plugin.models.spec import Direction, LayerSpec, MaskRule, ScoreOptions
from vllm_attn_plugin.models.weightless import META, Weightless, factor_of

_TOKENS, _ENCODER_TOKENS = len(TOKEN_TYPES), 5
# Masks are read on a sequence within these lengths. A longer window or chunk is read as none.
_SHORTEST, _LONGEST = 2**16, 2**20
_TYPE_ARGUMENTS = ("token_type_ids", "mm_token_type_ids")


@dataclass
class _Trace:
    names: dict[torch.nn.Module, str]
    layers: list[tuple[ReferenceLayer, Predicate | None]] = field(default_factory=list)

    def mask(self, *, mask_function: Predicate, kv_length: int, q_length: int, **others: Any) -> torch.Tensor:
        mask = torch.empty(1, 1, q_length, kv_length, device=META, dtype=others.get("dtype"))
        vars(mask)["predicate"] = mask_function
        return mask

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
    ) -> tuple[torch.Tensor, None]:
        result = query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[-1]), None
        if (len(query), query.shape[2]) != (1, _TOKENS):  # it attends over something other than the sequence
            return result
        whole_mask = (
            attention_mask if getattr(attention_mask, "_base", None) is None else attention_mask._base
        )
        predicate = getattr(whole_mask, "predicate", None)
        if attention_mask is not None and predicate is None:
            raise IsolatedError("it makes its masks by hand")
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        has_sinks = any("sink" in name for name, _ in module.named_parameters(recurse=False))
        scale = options.get("scaling")
        spec = LayerSpec(
            mask=MaskRule(Direction.CAUSAL if causal else Direction.BIDIRECTIONAL),
            scores=ScoreOptions(
                query.shape[-1] ** -0.5 if scale is None else float(scale),
                options.get("softcap") or None,
                has_sinks or options.get("s_aux") is not None,
            ),
            num_heads=query.shape[1],
            num_kv_heads=key.shape[1],
            head_size=query.shape[-1],
            value_size=value.shape[-1],
            dtype=query.dtype,
            kv_dtype=query.dtype,
        )
        layer = ReferenceLayer(
            index=layer_index(self.names[module]),
            spec=spec,
            input_scale=factor_of(query) * factor_of(key),
            cross=key.shape[2] != _TOKENS,
        )
        self.layers.append((layer, predicate))
        return result


def trace(config: Any, architecture: str | None, trust_remote_code: bool, max_length: int) -> Reading:
    torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    length = min(max(max_length, _SHORTEST), _LONGEST)
    config, model_class = _model_class(config, architecture, trust_remote_code)
    text_config = config.get_text_config()
    if getattr(config, "is_causal", True) is False:  # vLLM takes this from either configuration
        text_config.is_causal = False
    _restore_layers_without_rope(text_config)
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
    # vLLM reads some checkpoints into classes of its own.
    own_class = getattr(transformers, CONFIG_MAPPING_NAMES[config.model_type])
    return config if isinstance(config, own_class) else own_class.from_dict(config.to_dict()), model_class


def _restore_layers_without_rope(text_config: Any) -> None:
    """vLLM drops a layer type's entry if it is None, and the reference then fails to find it."""
    rope, layer_types = (
        getattr(text_config, "rope_parameters", None),
        getattr(text_config, "layer_types", None),
    )
    if rope and layer_types and set(rope) <= set(layer_types):
        text_config.rope_parameters = dict.fromkeys(layer_types) | rope


def _text_class(model_class: Any, text_config: Any) -> Any:
    siblings = vars(sys.modules[model_class.__module__]).items()
    named = (each for name, each in siblings if name.endswith("TextModel"))
    return next((each for each in named if each.config_class is type(text_config)), transformers.AutoModel)


def _build(model_class: Any, config: Any, trust_remote_code: bool) -> Any:
    # "eager" is the one implementation that every model accepts. `_run` puts ours behind that name.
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
        ones = torch.ones(1, _TOKENS, dtype=torch.long)
        layers = _text_layers(model, length, **dict.fromkeys(arguments, ones))
    # Images and prompts show only in a second run, in which tokens have types.
    if arguments:
        typed = _run(model, **dict.fromkeys(arguments, torch.tensor([TOKEN_TYPES])))
        has_images = getattr(model.config, "vision_config", None) is not None
        layers = [
            layer.with_mask(with_token_types(layer.spec.mask, predicate, has_images)) if predicate else layer
            for layer, (_, predicate) in zip(layers, typed, strict=True)
        ]
    return Reading(tuple(layers))


def _text_layers(model: Any, length: int, **types: torch.Tensor) -> list[ReferenceLayer]:
    if not (found := _run(model, **types)):
        raise IsolatedError("it does not use transformers' attention interface")
    predicates = {predicate for layer, predicate in found if predicate and not layer.cross}
    rules: dict[Predicate | None, MaskRule] = {
        predicate: text_rule(predicate, length) for predicate in predicates
    }
    return [layer.with_mask(rules.get(predicate, layer.spec.mask)) for layer, predicate in found]


def _run(model: Any, **types: torch.Tensor) -> list[tuple[ReferenceLayer, Predicate | None]]:
    found = _Trace({module: name for name, module in model.named_modules()})
    AttentionInterface.register("eager", found.attend)
    AttentionMaskInterface.register("eager", found.mask)
    for scope in (vars(sys.modules[type(module).__module__]) for module in found.names):
        if "eager_attention_forward" in scope:  # older models call it without asking the registry
            scope["eager_attention_forward"] = found.attend
    inputs = {"input_ids": torch.ones(1, _TOKENS, dtype=torch.long), **types}
    if (config := model.config).is_encoder_decoder:
        model = model.get_decoder()
        shape = (1, _ENCODER_TOKENS, getattr(config, "encoder_config", config).hidden_size)
        inputs["encoder_hidden_states"] = torch.empty(shape, dtype=torch.bfloat16, device=META)
    with torch.no_grad(), Weightless():
        if types and hasattr(model, "create_masks_for_generate"):
            inputs["attention_mask"] = _masks_for_generate(model, types)
        model.base_model(**inputs, use_cache=False)
    return found.layers


def _masks_for_generate(model: Any, types: dict[str, torch.Tensor]) -> Any:
    """A class that has its own for generation may make others in `forward`. We serve generation."""
    embeddings = torch.empty(1, _TOKENS, 1, dtype=torch.bfloat16, device=META)
    return model.create_masks_for_generate(
        model.config, embeddings, None, None, None, is_first_iteration=True, **types
    )

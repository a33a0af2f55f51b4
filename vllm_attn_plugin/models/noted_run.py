"""One run of a model from transformers, in which we note what each attention layer is given.

It changes transformers' registries, so it runs only in a process of its own.
"""

import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from vllm_attn_plugin.models.isolation import IsolatedError
from vllm_attn_plugin.models.mask_reading import TOKEN_TYPES, Predicate
from vllm_attn_plugin.models.reading import ReferenceLayer, layer_index
from vllm_attn_plugin.models.score_terms import FollowTerms, Terms, terms_of
from vllm_attn_plugin.models.spec import Direction, LayerSpec, MaskRule, ScoreOptions
from vllm_attn_plugin.models.weightless import META, Weightless, factor_of

_TOKENS, _ENCODER_TOKENS = len(TOKEN_TYPES), 5
_Layers = list[tuple[ReferenceLayer, Predicate | None]]


class _ByHandError(IsolatedError):
    """The model does some of the work of transformers' interfaces itself."""


@dataclass
class _Trace:
    names: dict[torch.nn.Module, str]
    layers: _Layers = field(default_factory=list)
    running: list[torch.nn.Module] = field(default_factory=list)  # the innermost is last

    def mask(self, *, mask_function: Predicate, kv_length: int, q_length: int, **others: Any) -> torch.Tensor:
        mask = torch.empty(1, 1, q_length, kv_length, device=META, dtype=others.get("dtype"))
        vars(mask)["terms"] = Terms(predicate=mask_function)
        return mask

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
    ) -> tuple[torch.Tensor, None]:
        result = query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[-1]), None
        if (len(query), query.shape[2]) != (1, _TOKENS):  # it attends over something other than the sequence
            return result
        terms = terms_of(attention_mask) or terms_of(getattr(attention_mask, "_base", None)) or Terms()
        if attention_mask is not None and terms.predicate is None:
            raise _ByHandError("it makes its masks by hand")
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
                terms.bias is not None,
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
            slopes=terms.slopes(query.shape[1]),
        )
        self.layers.append((layer, terms.predicate))
        return result

    def softmax(self, scores: torch.Tensor) -> None:
        """Of a module that does not call `attend`. Its keys are by now repeated for each head."""
        if scores.dim() != 4 or scores.shape[2] != _TOKENS:  # an experts' router, say
            return
        terms, heads = terms_of(scores), scores.shape[1]
        if not (terms and terms.head_size and terms.predicate):
            raise _ByHandError("it computes its own scores, in a way that cannot be followed")
        module = self.running[-1]
        spec = LayerSpec(
            mask=MaskRule(),
            scores=ScoreOptions(terms.scale, alibi=terms.bias is not None),
            num_heads=heads,
            num_kv_heads=getattr(module, "num_key_value_heads", getattr(module, "num_kv_heads", heads)),
            head_size=terms.head_size,
            value_size=terms.head_size,
            dtype=torch.bfloat16,
            kv_dtype=torch.bfloat16,
        )
        index = layer_index(self.names[module])
        layer = ReferenceLayer(index, spec, terms.input_scale, slopes=terms.slopes(heads))
        self.layers.append((layer, terms.predicate))

    def enter(self, module: torch.nn.Module, inputs: Any) -> None:
        self.running.append(module)

    def leave(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        self.running.pop()


def noted_run(model: Any, **types: torch.Tensor) -> _Layers:
    """Each layer, with the direction that its module states, and the predicate of its mask."""
    try:
        return _run_once(model, types, closely=False)
    except _ByHandError:
        return _run_once(model, types, closely=True)


def _run_once(model: Any, types: dict[str, torch.Tensor], closely: bool) -> _Layers:
    """`closely` follows each operation on scores and masks, which is slower."""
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
    with torch.no_grad(), Weightless(), ExitStack() as stack:
        if closely:
            stack.enter_context(FollowTerms(found.softmax))
            stack.enter_context(register_module_forward_pre_hook(found.enter))
            stack.enter_context(register_module_forward_hook(found.leave))
            inputs["attention_mask"] = torch.ones(1, _TOKENS, dtype=torch.long)  # ALiBi counts along it
        if types and hasattr(model, "create_masks_for_generate"):
            inputs["attention_mask"] = _masks_for_generate(model, types)
        model.base_model(**inputs, use_cache=False)
    if not found.layers:
        raise _ByHandError("it does not use transformers' attention interface")
    return found.layers


def _masks_for_generate(model: Any, types: dict[str, torch.Tensor]) -> Any:
    """A class that has its own for generation may make others in `forward`. We serve generation."""
    embeddings = torch.empty(1, _TOKENS, 1, dtype=torch.bfloat16, device=META)
    return model.create_masks_for_generate(
        model.config, embeddings, None, None, None, is_first_iteration=True, **types
    )

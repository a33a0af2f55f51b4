"""Runs a model from transformers, and notes what each attention layer is given.

This changes transformers' registries, so use it only in a process of its own.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from vllm_attn_plugin.models.factors import joint_factor
from vllm_attn_plugin.models.identity import layer_index
from vllm_attn_plugin.models.interception import (
    TYPE_ARGUMENTS,
    computed_mask,
    intercepting,
    masks_for_generate,
)
from vllm_attn_plugin.models.isolation import IsolatedError
from vllm_attn_plugin.models.mask_reading import TOKEN_TYPES, Predicate
from vllm_attn_plugin.models.reading import ReferenceLayer
from vllm_attn_plugin.models.score_terms import FollowTerms, Terms, terms_of
from vllm_attn_plugin.models.spec import Direction, LayerSpec, MaskRule, ScoreOptions
from vllm_attn_plugin.models.weightless import META, LiteralsKeepValues, Weightless

TOKENS, _ENCODER_TOKENS = len(TOKEN_TYPES), 5
_UNFOLLOWED = "it computes its own scores, in a way that cannot be followed"


class Noted(NamedTuple):
    layer: ReferenceLayer  # its mask holds only the direction that its module states
    block: torch.nn.Module
    predicate: Predicate | None = None  # the layer's mask function
    flash_window: int | None = None  # the window that flash attention would apply in place of the mask


def spec_of_call(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: MaskRule) -> LayerSpec:
    """The spec of a layer, by the operands that it gives transformers' attention function."""
    return LayerSpec(
        mask=mask,
        num_heads=query.shape[1],
        num_kv_heads=key.shape[1],
        head_size=query.shape[-1],
        value_size=value.shape[-1],
        dtype=query.dtype,
        kv_dtype=query.dtype,
    )


class _ByHandError(IsolatedError):
    """The model makes masks or scores itself, and not through transformers' interfaces."""


@dataclass
class _Trace:
    names: dict[torch.nn.Module, str]
    tokens: int
    layers: list[Noted] = field(default_factory=list)
    masks: list[torch.Tensor] = field(default_factory=list)
    running: list[torch.nn.Module] = field(default_factory=list)  # the innermost is last
    # While a model's own eager function runs, the terms of each softmax in it.
    own_scores: list[Terms | None] | None = None

    def mask(self, *, mask_function: Predicate, kv_length: int, q_length: int, **others: Any) -> torch.Tensor:
        mask = torch.empty(1, 1, q_length, kv_length, device=META, dtype=others.get("dtype"))
        vars(mask)["terms"] = Terms(predicate=mask_function)
        self.masks.append(mask)
        return mask

    def attend(
        self,
        eager: Callable | None,
        module: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        """Note a layer, and return an empty result, in place of the model's attention function `eager`."""
        result = query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[-1]), None
        if (len(query), query.shape[2]) != (1, self.tokens):  # this call is not over our text tokens
            return result
        terms = terms_of(attention_mask) or _terms_of_slice(attention_mask) or Terms()
        if attention_mask is not None and terms.predicate is None:
            raise _ByHandError("it makes its masks by hand")
        # transformers' own eager functions do what their options say, as its other kernels must.
        if eager is None or getattr(eager, "__module__", "").startswith("transformers."):
            scale = options.get("scaling")
            has_sinks = any("sink" in name for name, _ in module.named_parameters(recurse=False))
            terms = replace(
                terms,
                scale=query.shape[-1] ** -0.5 if scale is None else float(scale),
                input_scale=joint_factor(query, key),
                softcap=options.get("softcap") or None,
                sinks=has_sinks or options.get("s_aux") is not None,
            )
        else:
            if attention_mask is not None:
                vars(attention_mask)["terms"] = terms
            terms = self._terms_in(partial(eager, module, query, key, value, attention_mask, **options))
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        spec = spec_of_call(
            query, key, value, MaskRule(Direction.CAUSAL if causal else Direction.BIDIRECTIONAL)
        )
        layer = self._layer(module, spec, terms, cross=key.shape[2] != self.tokens)
        self.layers.append(Noted(layer, module, terms.predicate, options.get("sliding_window")))
        return result

    def softmax(self, scores: torch.Tensor) -> None:
        """Note a softmax in a model's own eager function, or in a module that does not call `attend`."""
        if self.own_scores is not None:
            self.own_scores.append(terms_of(scores))
            return
        if scores.dim() != 4 or scores.shape[2] != self.tokens:  # an experts' router, say
            return
        terms, heads = terms_of(scores), scores.shape[1]
        if not (terms and terms.head_size and terms.predicate):
            raise _ByHandError(_UNFOLLOWED)
        module = self.running[-1]
        spec = LayerSpec(
            mask=MaskRule(),
            num_heads=heads,
            # The keys are by now repeated for each head.
            num_kv_heads=getattr(module, "num_key_value_heads", getattr(module, "num_kv_heads", heads)),
            head_size=terms.head_size,
            value_size=terms.head_size,
            dtype=torch.bfloat16,
            kv_dtype=torch.bfloat16,
        )
        self.layers.append(Noted(self._layer(module, spec, terms), module, terms.predicate))

    def enter(self, module: torch.nn.Module, inputs: Any) -> None:
        self.running.append(module)

    def leave(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        self.running.pop()

    def _terms_in(self, call: Callable[[], Any]) -> Terms:
        found: list[Terms | None] = []
        self.own_scores = found
        try:
            call()
        finally:
            self.own_scores = None
        if len(found) != 1 or found[0] is None or not found[0].head_size:
            raise _ByHandError(_UNFOLLOWED)
        return found[0]

    def _layer(self, module: Any, spec: LayerSpec, terms: Terms, cross: bool = False) -> ReferenceLayer:
        spec = replace(
            spec, scores=ScoreOptions(terms.scale, terms.softcap, terms.sinks, terms.bias is not None)
        )
        index = layer_index(self.names[module])
        return ReferenceLayer(index, spec, terms.input_scale, cross, slopes=terms.slopes(spec.num_heads))


def _terms_of_slice(mask: Any) -> Terms | None:
    base = getattr(mask, "_base", None)
    is_corner = base is not None and (mask.stride(), mask.storage_offset()) == (base.stride(), 0)
    return terms_of(base) if is_corner else None


class NotedRuns:
    """Runs one model as often as a reading needs."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.names = {module: name for name, module in model.named_modules()}
        self.closely = False  # whether to follow each operation on scores and masks, which is slower
        self.by_values = False  # whether masks are computed, for a model that makes or changes them by hand
        self.operations = 0  # how many the latest run took

    def run(
        self, types: dict[str, torch.Tensor], tokens: int = TOKENS, most_operations: int | None = None
    ) -> list[Noted]:
        """Run the model, and return its attention layers. `types` maps arguments' names to token types."""
        while True:
            try:
                return self._run(tokens, Weightless(most_operations, self.by_values), types)
            except _ByHandError:
                if self.by_values or (self.closely and tokens != TOKENS):
                    raise
            self.closely, self.by_values = True, self.closely

    @property
    def entry(self) -> Any:
        """The module that a run calls."""
        return (self.model.get_decoder() if self.model.config.is_encoder_decoder else self.model).base_model

    def run_with(self, mask: Callable, attend: Callable, tokens: int, inputs: dict[str, Any]) -> None:
        """Run the model with these in place of transformers' mask function and attention function."""
        # Left to itself, a model may make an attention mask that has no values.
        ones = {name: torch.ones(1, tokens, dtype=torch.long) for name in ("input_ids", "attention_mask")}
        if (config := self.model.config).is_encoder_decoder:
            shape = (1, _ENCODER_TOKENS, getattr(config, "encoder_config", config).hidden_size)
            states = torch.empty(shape, dtype=self.model.dtype, device=META)
            ones["encoder_hidden_states"] = torch.nn.Parameter(states)  # so that its factor is 1
        with intercepting(self.model, mask, attend):
            types = {name: value for name, value in inputs.items() if name in TYPE_ARGUMENTS}
            self.entry(**ones | masks_for_generate(self.model, types) | inputs, use_cache=False)

    def _run(self, tokens: int, weightless: Weightless, types: dict[str, torch.Tensor]) -> list[Noted]:
        found = _Trace(self.names, tokens)
        with torch.no_grad(), weightless, ExitStack() as stack:
            if self.by_values:
                stack.enter_context(LiteralsKeepValues())
            if self.closely:
                stack.enter_context(FollowTerms(found.softmax))
                stack.enter_context(register_module_forward_pre_hook(found.enter))
                stack.enter_context(register_module_forward_hook(found.leave, always_call=True))
            self.run_with(computed_mask if self.by_values else found.mask, found.attend, tokens, types)
        if any(mask._version for mask in found.masks):
            raise _ByHandError("it changes its masks by hand")
        if not found.layers:
            raise _ByHandError("it does not use transformers' attention interface")
        self.operations = weightless.operations
        return found.layers

"""Builds a model from its code in transformers, and reads its layers' rules from a few runs.

This changes transformers' registries, so use it only in a process of its own.
"""

import inspect
import sys
import warnings
from dataclasses import replace
from typing import Any

import torch
import transformers

from vllm_attn_plugin.models.bare_model import bare_model
from vllm_attn_plugin.models.checkpoint import Checkpoint
from vllm_attn_plugin.models.identity import layer_index
from vllm_attn_plugin.models.indexed_run import is_indexed, read_indexed
from vllm_attn_plugin.models.interception import TYPE_ARGUMENTS
from vllm_attn_plugin.models.isolation import IsolatedError
from vllm_attn_plugin.models.mask_reading import (
    TOKEN_TYPES,
    MaskValues,
    hides_first_key,
    marked_see_ahead,
    text_rule,
    with_token_types,
)
from vllm_attn_plugin.models.noted_run import TOKENS, Noted, NotedRuns
from vllm_attn_plugin.models.position_run import read_indexer_positions, read_positions
from vllm_attn_plugin.models.reading import Reading, ReferenceLayer
from vllm_attn_plugin.models.resolution import Reference, resolve_reference
from vllm_attn_plugin.models.spec import Direction, MaskRule
from vllm_attn_plugin.models.tables import fill_tables, remember_arguments

# Masks are read on a sequence within these lengths. The size of a longer window or chunk is unknown.
_SHORTEST, _LONGEST = 2**16, 2**20
_ENDLESS = 2**30


def trace(checkpoint: Checkpoint, max_length: int, bidirectional: bool) -> Reading:
    torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    reference = resolve_reference(checkpoint)
    remember_arguments()
    text = reference.config.get_text_config()
    if bidirectional or getattr(reference.config, "is_causal", True) is False:
        text.is_causal = False  # vLLM takes this from either configuration
    layer_types, window = getattr(text, "layer_types", None), vars(text).get("sliding_window")
    slides = any("sliding" in str(each) for each in layer_types or ())
    if "sliding_window" in vars(text) and not window and (slides or (window == 0 and not layer_types)):
        text.sliding_window = _ENDLESS  # the window is turned off, and these layers cannot run without one
    return replace(
        _read_whole_or_text(reference, max_length),
        layer_count=getattr(text, "num_hidden_layers", None),
        cache_window=window if slides or not layer_types else None,
    )


def _read_whole_or_text(reference: Reference, max_length: int) -> Reading:
    text_config = reference.config.get_text_config()
    try:
        return _Reader(reference, max_length).reading()
    except (IsolatedError, MemoryError):
        raise
    except Exception:
        if text_config is reference.config or (text_class := _text_class(reference)) is None:
            raise
    # Some models cannot run without an image, or a package that only their towers need.
    reading = _Reader(Reference(text_class, text_config), max_length).reading()
    if not hasattr(reference.model_class, "create_masks_for_generate"):
        return reading
    # The whole model makes masks of its own, which its language model alone does not show.
    return replace(reading, layers=tuple(replace(each, spans_are_known=False) for each in reading.layers))


def _text_class(reference: Reference) -> Any:
    config_class = type(reference.config.get_text_config())
    siblings = vars(sys.modules[reference.model_class.__module__]).items()
    named = (each for name, each in siblings if name.endswith("TextModel"))
    own = next((each for each in named if getattr(each, "config_class", None) is config_class), None)
    # Remote code may have changed its language model, and transformers' would hide that.
    return own if own or reference.is_remote else transformers.MODEL_MAPPING.get(config_class, None)


class _Reader:
    def __init__(self, reference: Reference, max_length: int) -> None:
        self.model, self.is_remote = bare_model(*reference), reference.is_remote
        self.runs, self.max_length = NotedRuns(self.model), max_length
        self.length = min(max(max_length, _SHORTEST), _LONGEST)
        self.marked_see_ahead = False
        self.noted: list[Noted] = []  # in a run on text
        config = self.model.config
        self.has_media = config.get_text_config() is not config or hasattr(config, "vision_config")

    def reading(self) -> Reading:
        if is_indexed(self.model):
            self.noted = read_indexed(self.runs, self.length)
        layers = [each.layer for each in self.noted] or self._layers()
        fill_tables(self.model.float())
        rules = read_positions(self.runs, self.noted, self.max_length)
        layers = [replace(layer, positions=rule) for layer, rule in zip(layers, rules, strict=True)]
        rules = read_indexer_positions(self.runs, self.noted, self.max_length)
        layers = [replace(layer, indexer_positions=rule) for layer, rule in zip(layers, rules, strict=True)]
        indices = {index for name in self.runs.names.values() if (index := layer_index(name)) is not None}
        unread = frozenset(indices - {layer.index for layer in layers})
        has_prompt = any(layer.spec.mask.bidirectional_prompt for layer in layers)
        prompt_type = int(self.marked_see_ahead) if has_prompt else None
        return Reading(tuple(layers), unread_indices=unread, prompt_type=prompt_type)

    def _layers(self) -> list[ReferenceLayer]:
        parameters = inspect.signature(self.model.base_model.forward).parameters
        arguments = [name for name in TYPE_ARGUMENTS if name in parameters]
        try:
            self.noted = self.runs.run({})
            layers = self._text_layers(self.noted)
        except RuntimeError:
            if not arguments:
                raise
            # Given no token types, transformers 5.5's PaliGemma makes some that have no values. Its text is
            # type 1.
            ones = torch.ones(1, TOKENS, dtype=torch.long)
            self.noted = self.runs.run(dict.fromkeys(arguments, ones))
            layers = self._text_layers(self.noted)
        if self.runs.by_values:  # masks with values would be too large for a long prompt
            return layers
        if self.is_remote:
            layers = self._on_a_long_prompt(layers)
        if not arguments:
            return layers
        # Images and prompts show only in a run in which tokens have types.
        typed = self.runs.run(dict.fromkeys(arguments, torch.tensor([TOKEN_TYPES])))
        if predicate := next((noted.predicate for noted in typed if noted.predicate), None):
            self.marked_see_ahead = marked_see_ahead(predicate)
        return [
            layer.with_mask(with_token_types(layer.spec.mask, noted.predicate, self.has_media))
            if noted.predicate
            else layer
            for layer, noted in zip(layers, typed, strict=True)
        ]

    def _text_layers(self, found: list[Noted]) -> list[ReferenceLayer]:
        predicates = {each.predicate for each in found if each.predicate and not each.layer.cross}
        rules = {predicate: text_rule(predicate, self.length) for predicate in predicates}
        return [
            self._under(each, rules[each.predicate]) if each.predicate in rules else self._unmasked(each)
            for each in found
        ]

    def _under(self, noted: Noted, rule: MaskRule) -> ReferenceLayer:
        layer, _, predicate, flash_window = noted
        if isinstance(predicate, MaskValues):
            return replace(layer.with_mask(rule), reach_is_known=False)
        flagged = (layer.spec.mask.direction, rule.direction) == (Direction.BIDIRECTIONAL, Direction.CAUSAL)
        flagged = flagged and getattr(self.model, "_supports_flash_attn", False) and not self.has_media
        if flagged and self.is_remote:
            raise IsolatedError("its masks are causal, but its layers say that they are not")
        is_lost = not (rule.window or rule.chunk) and (
            (flash_window or _ENDLESS) < self.max_length
            or (predicate is not None and hides_first_key(predicate, self.max_length - 1))
        )
        return replace(layer.with_mask(rule), flagged_bidirectional=flagged, reach_is_known=not is_lost)

    def _unmasked(self, noted: Noted) -> ReferenceLayer:
        """The rule of a layer that gets no mask.

        Eager attention then sees every key, but transformers' other kernels go by the layer's flag and
        window.
        """
        layer = noted.layer
        if self.is_remote and layer.spec.mask.direction is Direction.CAUSAL and not layer.cross:
            raise IsolatedError("its layers get no mask, but say that they are causal")
        return replace(layer, reach_is_known=(noted.flash_window or _ENDLESS) >= self.max_length)

    def _on_a_long_prompt(self, layers: list[ReferenceLayer]) -> list[ReferenceLayer]:
        """Read the layers again on a long prompt: remote code may apply its window only to such a prompt."""
        stated = [
            value
            for name, value in vars(self.model.config.get_text_config()).items()
            if ("window" in name or "chunk" in name) and type(value) is int and value < self.max_length
        ]
        if max(stated, default=0) < TOKENS or all(_is_local(layer) for layer in layers):
            return layers
        try:  # the limit stops code that loops over tokens
            longer = self._text_layers(self.runs.run({}, max(stated) + 1, 4 * self.runs.operations))
            return [
                layer
                if _is_local(layer)
                else replace(layer.with_mask(other.spec.mask), reach_is_known=other.reach_is_known)
                for layer, other in zip(layers, longer, strict=True)
            ]
        except MemoryError:
            raise
        except Exception:
            return [replace(layer, reach_is_known=_is_local(layer)) for layer in layers]


def _is_local(layer: ReferenceLayer) -> bool:
    return bool(layer.spec.mask.window or layer.spec.mask.chunk)

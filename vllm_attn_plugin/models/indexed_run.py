"""Reads a latent model whose layers choose or pool their keys, and so make their masks by hand."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from vllm_attn_plugin.models.identity import layer_index
from vllm_attn_plugin.models.isolation import IsolatedError
from vllm_attn_plugin.models.mask_reading import Predicate, text_rule
from vllm_attn_plugin.models.noted_run import Noted, NotedRuns, spec_of_call
from vllm_attn_plugin.models.positions.response import replacing_forward
from vllm_attn_plugin.models.reading import ReferenceLayer
from vllm_attn_plugin.models.spec import MaskRule, ScoreOptions
from vllm_attn_plugin.models.weightless import META, Weightless, aten
from vllm_attn_plugin.visibility.latent import LatentRule

# A multiple of every known ratio, with more keys and more groups than any known indexer chooses.
_TOKENS = 65 * 128


def indexers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    return (each for each in module.modules() if type(each).__name__.endswith("Indexer"))


def is_indexed(model: Any) -> bool:
    fields = vars(model.config.get_text_config())
    return "compress_rates" in fields or ("kv_lora_rank" in fields and any(indexers(model)))


def read_indexed(runs: NotedRuns, length: int) -> list[Noted]:
    """Each layer, with its whole rule but for positions. Its mask is read at `length` tokens."""
    run = _Run(runs.names, length)
    forwards = {each: partial(run.choose, each.forward) for each in indexers(runs.model)}
    with torch.no_grad(), run, replacing_forward(forwards):
        runs.run_with(run.mask, run.attend, _TOKENS, {})
    return run.layers


class _Run(Weightless):
    def __init__(self, names: dict[torch.nn.Module, str], length: int) -> None:
        super().__init__()
        self.names, self.length, self.keeps_masks = names, length, False
        self.layers: list[Noted] = []
        self.predicates: list[Predicate] = []
        self.is_choosing = False
        self.list_width: int | None = None  # of the latest indexer's result
        self.counts: list[int] = []  # of each top-k that an indexer took since the last layer

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if self.is_choosing and operator.overloadpacket is aten.arange:  # or its mask would get values
            return operator(*args, **(kwargs or {}) | {"device": META})
        if operator is aten.topk.default and self.is_choosing:
            if args[1] >= args[0].shape[-1]:
                raise IsolatedError(f"its indexer chooses all of {_TOKENS} tokens")
            self.counts.append(args[1])
        return super().__torch_dispatch__(operator, types, args, kwargs)

    def choose(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        self.is_choosing = True
        chosen = forward(*args, **kwargs)
        self.is_choosing = False
        self.list_width = (chosen[0] if isinstance(chosen, tuple) else chosen).shape[-1]
        return chosen

    def mask(self, *, mask_function: Predicate, kv_length: int, q_length: int, **others: Any) -> torch.Tensor:
        self.predicates.append(mask_function)
        return torch.empty(1, 1, q_length, kv_length, device=META, dtype=others.get("dtype"))

    def attend(
        self, eager: Any, module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any
    ) -> tuple[torch.Tensor, None]:
        counts, self.counts, groups = self.counts, [], key.shape[2] - _TOKENS
        listed = self.list_width if hasattr(module, "indexer") else None
        with torch._C._DisableTorchDispatch():
            masks = {text_rule(each, self.length) for each in self.predicates} or {MaskRule()}
        is_plain = len(masks) == 1 and len(counts) <= 1 and (not groups or _TOKENS % groups == 0)
        if not is_plain or (counts and not groups and counts != [listed]):
            raise IsolatedError("it chooses its keys in a way that cannot be followed")
        spec = replace(
            spec_of_call(query, key, value, masks.pop()),
            scores=ScoreOptions(float(options["scaling"]), sinks=options.get("s_aux") is not None),
            latent=LatentRule(counts[0] if counts else listed, groups and _TOKENS // groups),
        )
        if listed and not counts:
            spec = replace(spec, latent=LatentRule(listed, shares_list=True))
        self.layers.append(Noted(ReferenceLayer(layer_index(self.names[module]), spec), module))
        return query.new_empty(1, _TOKENS, query.shape[1], value.shape[-1]), None

"""Reads each layer's `PositionRule` from a model's code in transformers."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from vllm_attn_plugin.models.indexed_run import indexers, is_indexed
from vllm_attn_plugin.models.noted_run import Noted, NotedRuns
from vllm_attn_plugin.models.positions import fitting
from vllm_attn_plugin.models.positions.response import (
    TOKENS,
    Response,
    is_norm,
    marked_projection,
    replacing_forward,
    sample_positions,
)
from vllm_attn_plugin.models.positions.rule import PositionRule
from vllm_attn_plugin.models.weightless import META, LiteralsKeepValues, Weightless, aten

Block = torch.nn.Module  # holds one layer's projections, and calls the attention function


class _DoneError(BaseException):
    """Ends a run early. Models' own handlers must not catch it."""


def read_positions(runs: NotedRuns, layers: Sequence[Noted], length: int) -> list[PositionRule | None]:
    """Each layer's rule for sequences of up to `length` tokens, or None where it cannot be read."""
    head_sizes = {each.block: each.layer.spec.head_size for each in layers if not each.layer.cross}
    run = _Run(runs, head_sizes)
    responses = run.responses(length, list(head_sizes))
    # Layers that give the same numbers share one fit, and one block stands for them in further runs.
    alike: dict[bytes, Block] = {}
    stand_ins = {block: alike.setdefault(_numbers(each), block) for block, each in responses.items()}
    rules = {block: fitting.fit(responses[block], run.edges) for block in alike.values()}
    if rotating := [block for block, rule in rules.items() if rule and rule.frequencies]:
        shortest = run.responses(2, rotating)
        for block in rotating:
            rule = rules[block]
            if rule and (block not in shortest or not _agree(fitting.fit(shortest[block]), rule)):
                rules[block] = run.by_length(block, responses[block], rule, length)
    return [rules[stand_ins[each.block]] if each.block in stand_ins else None for each in layers]


def read_indexer_positions(
    runs: NotedRuns, layers: Sequence[Noted], length: int
) -> list[PositionRule | None]:
    """The rule of each layer's indexer, by its queries. None where it has none, or that cannot be read."""
    own: list[Any] = [next(indexers(each.block), None) if each.layer.spec.latent else None for each in layers]
    # A model's indexers are of one class, so the first stands for them all.
    if (first := next(filter(None, own), None)) is None:
        return own
    run = _IndexerRun(runs, {first: first.head_dim})
    response = run.responses(length, [first]).get(first)
    rule = fitting.fit(response, run.edges) if response else None
    return [rule if each else None for each in own]


def _numbers(response: Response) -> bytes:
    return torch.cat([response.queries, response.keys]).numpy().tobytes()


def _agree(one: PositionRule | None, other: PositionRule | None) -> bool:
    if not (one and other) or abs(one.magnitude / other.magnitude - 1) > 1e-5:
        return False
    # At few positions, the slowest pairs may seem not to rotate.
    pairs = zip(one.frequencies, other.frequencies, strict=False)
    return all(abs(first - second) < 3e-7 + 1e-5 * abs(first) for first, second in pairs)


class _Run(Weightless):
    """Runs the model with marks for its blocks' projections, and keeps what each block attends with."""

    def __init__(self, runs: NotedRuns, head_sizes: dict[Block, int]) -> None:
        super().__init__(keeps_values=True)
        self.runs, self.head_sizes, self.model = runs, head_sizes, runs.model
        self.keeps_masks, text = not is_indexed(self.model), self.model.config.get_text_config()
        fields = list(_fields(vars(text)))
        # The lengths at which a rule might change. They only choose where to look.
        words = ("position", "floor_scale", "seq_len")
        stated = (value for name, value in fields if any(word in name for word in words))
        self.edges = sorted({int(each) for each in stated if type(each) in (int, float) and each > 2})
        sections = (getattr(module, "mrope_section", None) for module in self.model.modules())
        self.axes = len(dict(fields).get("mrope_section") or next(filter(None, sections), None) or [0])
        self.positions = sample_positions(2)
        self.wanted: list[Block] = []
        self.running: Block | None = None  # a wanted block that has not attended yet
        self.found: dict[Block, Response | None] = {}

    def responses(self, length: int, blocks: list[Block]) -> dict[Block, Response]:
        """The responses that could be measured, in a sequence of `length` tokens."""
        self.positions = sample_positions(length, self.edges, self.axes)
        self.wanted, self.running, self.found = blocks, None, {}
        forwards: dict[torch.nn.Module, Any] = {}
        for block in self.head_sizes:
            forwards |= dict(self._stubs(block))
            forwards[block] = partial(self._enter, block, block.forward)
        # What is not measured by the time of an error stays unknown.
        with (
            suppress(Exception, _DoneError),
            torch.no_grad(),
            self,
            LiteralsKeepValues(),
            replacing_forward(forwards),
        ):
            self.runs.run_with(self._mask, self._attend, TOKENS, self._inputs())
        return {block: response for block, response in self.found.items() if response}

    def by_length(self, block: Block, longest: Response, long: PositionRule, length: int) -> Any:
        """The rule of a block whose rotation depends on the length of the sequence, or None."""
        first, short, trained = self._rule(block, 2), None, 0
        for edge in (edge for edge in self.edges if edge < length):
            if _agree(rule := self._rule(block, edge), first):
                short, trained = rule, edge
        middle = (trained + length + 1) // 2
        if short is None or (between := self._fresh_response(block, middle)) is None:
            return None
        dynamic = fitting.with_dynamic_scaling(short, trained, long, length)
        measured = ((between, torch.full((TOKENS,), middle)), (longest, torch.full((TOKENS,), length)))
        if not any(response.misrotated(dynamic, lengths).numel() for response, lengths in measured):
            return dynamic if dynamic.magnitude == long.magnitude else None
        return None if between.misrotated(long).numel() else replace(long, short_up_to=trained)

    def _rule(self, block: Block, length: int) -> PositionRule | None:
        response = self._fresh_response(block, length)
        return fitting.fit(response, self.edges) if response else None

    def _fresh_response(self, block: Block, length: int) -> Response | None:
        self.responses(2, [block])  # a dynamic embedding remembers its longest sequence until a short one
        return self.responses(length, [block]).get(block)

    def _inputs(self) -> dict[str, torch.Tensor]:
        parameters = inspect.signature(self.runs.entry.forward).parameters.values()
        if not any(each.name == "position_ids" or each.kind is each.VAR_KEYWORD for each in parameters):
            return {}
        return {"position_ids": self.positions[:, None] if self.axes > 1 else self.positions}

    def _stubs(self, block: Block) -> Iterator[tuple[torch.nn.Module, Any]]:
        # An indexer or a compressor has projections too, which must not be taken for the block's.
        inner = {
            each
            for child in block.children()
            if type(child).__name__.endswith(("Indexer", "Compressor"))
            for each in child.modules()
        }
        for module in set(block.modules()) - inner:
            if isinstance(module, torch.nn.Linear | Conv1D):
                width = module.nf if isinstance(module, Conv1D) else module.out_features
                yield module, partial(self._project, width)
            elif is_norm(module):
                yield module, lambda states, *args, **kwargs: states

    def _project(self, width: int, states: torch.Tensor) -> torch.Tensor:
        if self.running is None:
            return torch.empty(*states.shape[:-1], width, device=META)
        with torch._C._DisableTorchDispatch():
            return marked_projection(states.shape[:-1], width, self.head_sizes[self.running], torch.float32)

    def _enter(self, block: Block, forward: Any, *args: Any, **kwargs: Any) -> Any:
        self.running = block if block not in self.found else None
        return forward(*args, **kwargs)

    def _mask(self, *, kv_length: int, q_length: int, **others: Any) -> torch.Tensor:
        return torch.empty(1, 1, q_length, kv_length, device=META)

    def _attend(self, eager: Any, module: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> tuple:
        # Groups have no values, and nor have the keys that they are joined to. Those turn as queries do.
        self._note(query[0, 0], query[0, 0] if key.is_meta and not self.keeps_masks else key[0, 0])
        return torch.empty(len(query), query.shape[2], query.shape[1], value.shape[-1], device=META), None

    def _note(self, queries: torch.Tensor, keys: torch.Tensor) -> None:
        if (block := self.running) is None or not len(queries) == len(keys) == TOKENS:
            return
        self.running, has_values = None, not (queries.is_meta or keys.is_meta)
        with torch._C._DisableTorchDispatch():
            self.found[block] = Response.of(self.positions, queries, keys) if has_values else None
        if all(each in self.found for each in self.wanted):
            raise _DoneError

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if operator in (aten.bmm.default, aten.baddbmm.default):  # in a block that computes its own scores
            self._note(args[-2][0], args[-1][0].T)
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        # Some models number their tokens themselves, whatever `position_ids` are.
        if operator.overloadpacket is aten.arange and len(result) == TOKENS and result[0] == 0:
            return self.positions[0].to(result.dtype, copy=True)
        return result


class _IndexerRun(_Run):
    """Its blocks are indexers, which multiply queries by keys themselves."""

    def _attend(self, eager: Any, module: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> tuple:
        self.running = None
        return super()._attend(eager, module, query, key, value)

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        is_product = operator in (aten.bmm.default, aten.mm.default)
        if is_product and self.running and args[0].shape[-1] == self.head_sizes[self.running]:
            queries = args[0].reshape(TOKENS, -1, args[0].shape[-1])[:, 0]
            self._note(queries, queries)
        return super().__torch_dispatch__(operator, types, args, kwargs)


def _fields(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A configuration's fields, and those of the dictionaries in it."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _fields(value)
        else:
            yield str(name), value

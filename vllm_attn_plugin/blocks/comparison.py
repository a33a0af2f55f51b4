"""Runs the reference without weights, and at each attention block compares it with the engine's record.

The model's own `forward` makes the masks and rotations. Only the block being compared has its weights.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from transformers import PreTrainedModel

from vllm_attn_plugin.blocks.block_call import BlockCall, LongMask, NotComparableError
from vllm_attn_plugin.blocks.indexing import Choices
from vllm_attn_plugin.blocks.judging import BlockResult, judge, over_requests
from vllm_attn_plugin.blocks.matching import attention_blocks, counterpart
from vllm_attn_plugin.blocks.record import Record, RecordedBlock
from vllm_attn_plugin.blocks.reference import Deployment
from vllm_attn_plugin.blocks.rounding import Rounding
from vllm_attn_plugin.blocks.weights import Weights
from vllm_attn_plugin.models.bare_model import bare_model
from vllm_attn_plugin.models.following import UNFOLLOWED, follow
from vllm_attn_plugin.models.indexed_run import indexers, is_indexed
from vllm_attn_plugin.models.interception import (
    TYPE_ARGUMENTS,
    computed_mask,
    intercepting,
    masks_for_generate,
)
from vllm_attn_plugin.models.positions.response import replacing_forward
from vllm_attn_plugin.models.tables import fill_tables, remember_arguments
from vllm_attn_plugin.models.weightless import META, LiteralsKeepValues, Weightless

# A longer sequence is compared on a sample of rows. A block that allows no sample is compared on this many.
# It is more than an indexer chooses, so that some rows have a choice.
WHOLE_ROWS = 2560
# The error of an fp8 cache, for a block whose keys cannot be rounded alike because it computes its own
# scores.
_FP8_NOISE = 0.06
NOT_FINITE = "its output is not finite"


def compare_blocks(
    deployment: Deployment, records: Sequence[Record], progress: Callable[[str], None]
) -> list[BlockResult]:
    """Each recorded block's result, in the order in which the engine runs them."""
    results: dict[str, list[BlockResult]] = defaultdict(list)
    run = _Run(deployment)
    for record in records:
        progress(f"Comparing the blocks on {record.topic}...")
        for result in run.compare(record):
            results[result.name].append(result)
    return sorted(map(over_requests, results.values()), key=lambda each: each.is_text)


def sample_rows(record: Record) -> torch.Tensor:
    """The rows of a long sequence to compare: around each edge, the last, and some all along."""
    length, first = record.length, record.steps[0].start
    starts = [step.start for step in record.steps]
    edges = {first, *(2**bit for bit in range(length.bit_length())), *starts[:8], *starts[-16:]}
    rows = {*(edge + step for edge in edges for step in (-1, 0, 1)), *range(length - 24, length)}
    rows |= set(torch.linspace(first, length - 1, 96).long().tolist())
    ordered = sorted(row for row in rows if first <= row < length)
    return torch.tensor(ordered[1 - len(ordered) % 2 :])  # an odd number is no other dimension of a tensor


class _Run:
    def __init__(self, deployment: Deployment) -> None:
        reference, files = deployment.reference()
        remember_arguments()
        self.deployment, self.model = deployment, bare_model(*reference).float()
        fill_tables(self.model)
        follow(self.model, deployment.disputes)
        self.weights, self.blocks = Weights(self.model, files), dict(attention_blocks(self.model))
        self.text_blocks = _in_text_model(self.model, self.blocks)
        self.length = 0  # of the text in the current run
        self.recurrent: dict[
            type, Any
        ] = {}  # a result of each class of block that calls no attention function
        self.call: BlockCall | None = None
        self.choices: Choices = {}
        self.calls: Counter[str] = Counter()
        self.found: dict[tuple[str, int], BlockResult] = {}

    def compare(self, record: Record) -> list[BlockResult]:
        results = self._results(record)
        is_causal = record.prompt_length < record.length
        if record.length > WHOLE_ROWS and is_causal and any(each.ok is None for each in results):
            inputs = {
                name: each[:, :WHOLE_ROWS] if each.shape == (1, record.length) else each
                for name, each in record.inputs.items()
            }
            shorter = (
                self._results(replace(record, inputs=inputs))
                if record.steps[0].start < WHOLE_ROWS
                else results
            )
            results = [
                replace(other, gaps=(f"beyond its first {WHOLE_ROWS:,} rows: {each.detail}",))
                if each.ok is None
                else each
                for each, other in zip(results, shorter, strict=True)
            ]
        return results

    def _results(self, record: Record) -> list[BlockResult]:
        wanted: dict[str, dict[int, RecordedBlock]] = defaultdict(dict)
        for block in record.blocks:
            alike = (name for name in self.blocks if (name in self.text_blocks) == block.is_text)
            if not (block.problem or block.first_nan) and (name := counterpart(block.name, alike)):
                wanted[name][block.call] = block
        self.length = record.length
        self.calls, self.found, failure = Counter(), {}, "its reference has no such block"
        every, self.recurrent = {name: wanted.get(name, {}) for name in self.blocks}, {}
        forwards = {
            self.blocks[name]: partial(self._enter, record, name, calls, self.blocks[name].forward)
            for name, calls in every.items()
        }
        weightless = Weightless(keeps_values=True)
        weightless.keeps_masks = not is_indexed(self.model)
        try:
            with (
                intercepting(self.model, self._mask, self._attend),
                replacing_forward(forwards),
                weightless,
                LiteralsKeepValues(),
            ):
                self.model.base_model(**self._inputs(record), use_cache=False)
        except MemoryError:
            raise
        except Exception as error:  # a model's own code may raise anything
            failure = _raised(error)
        return [
            self.found.get((block.name, block.call)) or _without_reference(record, block, failure)
            for block in record.blocks
        ]

    def _inputs(self, record: Record) -> dict[str, Any]:
        inputs: dict[str, Any] = dict(record.inputs)
        if self.model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs.pop("input_ids")
            return inputs
        types = {name: each for name, each in inputs.items() if name in TYPE_ARGUMENTS}
        masks = masks_for_generate(self.model, types) if self.deployment.has_spans else {}
        return inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])} | masks

    def _mask(self, **options: Any) -> torch.Tensor:
        if options["q_length"] <= WHOLE_ROWS or options["q_length"] != self.length:
            return computed_mask(**options)
        mask = torch.empty(1, 1, options["q_length"], options["kv_length"], device=META)
        vars(mask)["long_mask"] = LongMask(options["mask_function"])
        return mask

    def _attend(
        self, eager: Any, module: Any, query: Any, key: Any, value: Any, *args: Any, **options: Any
    ) -> Any:
        if self.call:
            return self.call.attend(eager, module, query, key, value, *args, **options)
        return torch.empty(len(query), query.shape[2], query.shape[1], value.shape[-1], device=META), None

    def _enter(
        self,
        record: Record,
        name: str,
        calls: dict[int, RecordedBlock],
        forward: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        block, kind = calls.get(self.calls[name]), type(self.blocks[name])
        self.calls[name] += 1
        if any(indexers(self.blocks[name])):
            self.choices.clear()
        if block is None:
            is_slow = kind in self.recurrent and self.length > WHOLE_ROWS  # even without values
            return self.recurrent[kind] if is_slow else forward(*args, **kwargs)
        with _disable_current_modes():
            try:
                self.call = BlockCall(self.blocks[name], forward, args, kwargs, block, self.choices)
                self.found[block.name, block.call] = self._judged(record, name, self.call)
            except MemoryError:
                raise
            except Exception as error:
                self.found[block.name, block.call] = _without_reference(record, block, _raised(error))
            call, self.call = self.call, None
        if call is None or call.result is None:
            return forward(*args, **kwargs)
        result = _without_values(call)
        self.recurrent |= {} if call.has_attended else {kind: result}
        return result

    def _judged(self, record: Record, name: str, call: BlockCall) -> BlockResult:
        block = call.recorded
        is_whole = not block.is_text or call.count <= WHOLE_ROWS
        rows = (
            torch.arange(record.steps[0].start * block.is_text, call.count)
            if is_whole
            else sample_rows(record)
        )
        outputs = []
        with self.weights.loaded(name) as quantised:
            # The exact run comes last, since a later block may take its keys.
            for rounding in (
                Rounding(self.deployment.dtype, block.cache_dtype, block.cache_scales),
                Rounding(),
            ):
                with rounding.within(call.block, quantised):
                    outputs.append(
                        rounding.of(call.whole(rounding)[rows] if is_whole else call.sampled(rows, rounding))
                    )
        rounded, exact = outputs
        if exact.shape[1] != block.files["output"].width or not exact.isfinite().all():
            raise NotComparableError("its reference gives another shape, or no finite result")
        least_noise = _FP8_NOISE if block.cache_dtype and not call.has_attended else 0.0
        result = judge(record, block, rows, exact, rounded, least_noise)
        disputes = [each for each in self.deployment.disputes if each in UNFOLLOWED]
        if disputes and block.is_text and not result.ok:
            raise NotComparableError(f"transformers cannot run the rule that we follow under {disputes[0]}")
        return result


def _in_text_model(model: Any, blocks: dict[str, torch.nn.Module]) -> set[str]:
    text = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        owners = [model.get_decoder()]
    else:
        owners = [
            each for each in model.modules() if isinstance(each, PreTrainedModel) and each.config is text
        ]
    inside = {module for owner in owners or [model.get_decoder()] for module in owner.modules()}
    return {name for name, block in blocks.items() if block in inside}


def _without_values(call: BlockCall) -> Any:
    """A result like the block's, for all of its rows, so that the rest of the model costs nothing."""
    is_tuple = isinstance(call.result, tuple | list)
    first = call.result[0] if is_tuple else call.result
    is_whole = first.shape[:-1].numel() == call.count
    output = torch.empty(first.shape if is_whole else (*call.shape[:-1], first.shape[-1]), device=META)
    return (output, *call.result[1:]) if is_tuple else output


def _without_reference(record: Record, block: RecordedBlock, reason: str) -> BlockResult:
    result = BlockResult(block.name, None, request=record.topic, is_text=block.is_text)
    given = min(block.first_nan.get(each, inf) for each in ("input", "keys"))
    if (row := block.first_nan.get("output")) is not None and given == inf:
        phase = record.phase(row) if block.is_text else "the tower"
        return replace(result, ok=False, position=row, phases=(phase,), detail=NOT_FINITE)
    return replace(result, detail=block.problem or ("its input is not finite" if block.first_nan else reason))


def _raised(error: Exception) -> str:
    text = " ".join(str(error).split())[:200]
    return (
        text
        if type(error).__module__.startswith("vllm_attn_plugin")
        else f"its reference raised {type(error).__name__}: {text}"
    )

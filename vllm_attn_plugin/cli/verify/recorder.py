"""Records each attention block's input and output in a worker. The engine must run one request at a time."""

import shutil
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_attn_plugin.blocks.matching import attention_blocks
from vllm_attn_plugin.blocks.record import RecordedBlock, RecordedStep, RowFile
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.kernels.shape import FP8_DTYPES
from vllm_attn_plugin.models.identity import Component

_ATTRIBUTE = "_vllm_attn_plugin_recorder"
_STATES = ("hidden_states", "x", "hidden_state", "query")
POOLED = "the last hidden states"


def start(worker: Any, folder: Path, earlier: Path | None, share: float) -> None:
    """Record into `folder`.

    `earlier` holds a cached prefix's rows. Of the text blocks, `share` are recorded.
    """
    vars(worker)[_ATTRIBUTE] = _Recorder(worker, folder, earlier, share)


def finish(worker: Any) -> tuple[list[RecordedStep], list[RecordedBlock]]:
    recorder = vars(worker).pop(_ATTRIBUTE)
    recorder.undo.close()
    return recorder.steps, recorder.recorded() if get_tp_group().rank_in_group == 0 else []


class _Recorder:
    def __init__(self, worker: Any, folder: Path, earlier: Path | None, share: float) -> None:
        self.folder, self.earlier, self.config = folder, earlier, worker.vllm_config
        self.steps: list[RecordedStep] = []
        self.blocks: dict[tuple[str, int], RecordedBlock] = {}
        self.calls: Counter[str] = Counter()
        self.undo, model = ExitStack(), worker.get_model()
        self.undo.enter_context(
            mock.patch.object(worker, "execute_model", partial(self._step, worker.execute_model))
        )
        self._without_graphs(worker.model_runner, model)
        self.described = {name: self._described(name, block) for name, block in attention_blocks(model)}
        self.chosen = _spread(self.described, self._kinds(model), share)
        for name in self.chosen:
            block = model.get_submodule(name)
            self.undo.enter_context(
                mock.patch.object(block, "forward", partial(self._run, name, block, block.forward))
            )
        if pooler := getattr(model, "pooler", None):
            self.undo.enter_context(pooler.register_forward_pre_hook(self._pool, with_kwargs=True))

    def recorded(self) -> list[RecordedBlock]:
        ran = {name for name, _ in self.blocks}
        missed = (
            block for name, block in self.described.items() if block.is_text and name in self.chosen - ran
        )
        return [
            *self.blocks.values(),
            *(replace(block, problem="the engine never called it") for block in missed),
        ]

    def _without_graphs(self, runner: Any, model: Any) -> None:
        """No Python runs in a compiled or replayed graph, so nothing could be recorded there."""
        switches = [(module, "do_not_compile", True) for module in model.modules()]
        switches += [
            (getattr(runner, "cudagraph_manager", None), "_graphs_captured", False),
            (getattr(runner, "cudagraph_dispatcher", None), "keys_initialized", False),
        ]
        for owner, name, value in switches:
            if name in getattr(owner, "__dict__", ()):
                self.undo.enter_context(mock.patch.object(owner, name, value))

    def _layers(self, block: torch.nn.Module) -> list[Any]:
        known = self.config.compilation_config.static_forward_context
        layers = [each for each in block.modules() if any(each is layer for layer in known.values())]
        # Before vLLM 0.30, the Transformers backend keeps attention layers outside of the model.
        outside = known.get(f"{getattr(block, 'layer_idx', None)}.attn")
        return layers or ([outside] if outside else [])

    def _described(self, name: str, block: torch.nn.Module) -> RecordedBlock:
        layers = self._layers(block)
        built = [
            each
            for layer in layers
            if (each := state_of(self.config).layers.get(getattr(layer, "layer_name", "")))
        ]
        described = RecordedBlock(
            name, bool(layers) and all(each.id.component is Component.TEXT for each in built)
        )
        formats = {getattr(layer, "kv_cache_dtype", "auto") for layer in layers} - {"auto"}
        stored: str = min(formats, default="auto")
        if "4" in stored.replace("e4m3", "") or "turbo" in stored:
            described.problem = f"its {stored} cache rounds too coarsely to tell a fault"
        elif ("8" in stored and (not built or built[0].spec.cached)) or getattr(
            self.config.quant_config, "enable_c8_quant", False
        ):
            is_fp8 = bool(built) and built[0].spec.kv_dtype in FP8_DTYPES
            # Any other cache of 8 bits is no less exact than this.
            described.cache_dtype = built[0].spec.kv_dtype if is_fp8 else torch.float8_e4m3fn
            if is_fp8 and not built[0].spec.latent:
                described.cache_scales = (layers[0]._k_scale_float, layers[0]._v_scale_float)
        return described

    def _kinds(self, model: Any) -> dict[str, Any]:
        built = state_of(self.config).layers
        return {
            name: (
                type(block := model.get_submodule(name)),
                *(
                    built[each.layer_name].spec
                    for each in self._layers(block)
                    if getattr(each, "layer_name", None) in built
                ),
            )
            for name in self.described
        }

    def _step(self, execute: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if count := scheduled.total_num_scheduled_tokens:
            new = [each.num_computed_tokens for each in scheduled.scheduled_new_reqs]
            self.steps.append(
                RecordedStep((new or scheduled.scheduled_cached_reqs.num_computed_tokens)[0], count)
            )
            self.calls = Counter(
                {name: calls for name, calls in self.calls.items() if not self.described[name].is_text}
            )
        return execute(scheduled, *args, **kwargs)

    def _run(self, name: str, block: torch.nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        given = (*map(kwargs.get, _STATES), *args, *kwargs.values())
        states = next((each for each in given if torch.is_tensor(each) and each.is_floating_point()), None)
        described = self.described[name]
        # Each call of a tower's block adds rows. A text block's further calls in a step are those of a loop.
        call = self.calls[name] * described.is_text
        self.calls[name] += 1
        recorded = self.blocks.setdefault((name, call), replace(described, call=call, files={}, first_nan={}))
        if states is None:
            recorded.problem = "its input is no plain tensor"
            return forward(*args, **kwargs)
        self._write(recorded, "input", states)
        if (keys := kwargs.get("encoder_hidden_states")) is not None and "keys" not in recorded.files:
            self._write(recorded, "keys", keys)
        result = forward(*args, **kwargs)
        self._write(
            recorded,
            "output",
            _whole_output(block, kwargs.get("output") if result is None else result, states),
        )
        return result

    def _pool(self, pooler: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        recorded = self.blocks.setdefault((POOLED, 0), RecordedBlock(POOLED, True))
        self._write(recorded, "output", (*args, kwargs.get("hidden_states"))[0])

    def _write(self, block: RecordedBlock, role: str, tensor: torch.Tensor | None) -> None:
        if get_tp_group().rank_in_group or block.problem:
            return
        if tensor is None or not self.folder.is_dir():
            on_another_host = "its rank is on another host. Set TMPDIR to a folder that all hosts share"
            block.problem = "its output is no plain tensor" if tensor is None else on_another_host
            return
        rows, path = tensor.reshape(-1, tensor.shape[-1]), f"{block.name}.{block.call}.{role}"
        file = block.files.setdefault(role, RowFile(self.folder / path, rows.shape[1], rows.dtype))
        first = file.count
        if block.is_text and role != "keys":
            first, count = self.steps[-1]
            if len(rows) < count:
                block.problem = "this rank holds only some of a step's rows"
                return
            rows = rows[:count]  # the rest is padding
            if first and not file.count and self.earlier and (self.earlier / path).is_file():
                shutil.copyfile(self.earlier / path, file.path)
        rows = rows.cpu()
        file.write(first, rows)
        if len(broken := (~rows.isfinite()).any(1).nonzero()):
            block.first_nan.setdefault(role, first + int(broken[0]))


def _whole_output(block: torch.nn.Module, result: Any, states: torch.Tensor) -> torch.Tensor | None:
    """The block's output over all ranks. Some blocks leave the sum over ranks, or a bias, to their caller."""
    output, *others = result if isinstance(result, tuple) else (result,)
    if not torch.is_tensor(output):
        return None
    group, projections = (
        get_tp_group(),
        [each for each in block.modules() if isinstance(each, RowParallelLinear)],
    )
    if any(each.tp_size > 1 and not each.reduce_results for each in projections):
        output = group.all_reduce(output.clone())
    elif not projections and output.shape[-1] * group.world_size == states.shape[-1]:
        output = group.all_gather(output, -1)
    biases = [each for each in others if torch.is_tensor(each) and each.shape == output.shape[-1:]]
    return output + biases[0] if biases else output


def _spread(blocks: dict[str, RecordedBlock], kinds: dict[str, Any], share: float) -> set[str]:
    """The first block of each kind, and of the other text blocks an evenly spread share."""
    text = [name for name, block in blocks.items() if block.is_text]
    firsts = {kinds[name]: name for name in reversed(text)}.values()
    spread = (name for index, name in enumerate(text) if int((index + 1) * share) > int(index * share))
    return {*firsts, *spread, *(blocks.keys() - text)}

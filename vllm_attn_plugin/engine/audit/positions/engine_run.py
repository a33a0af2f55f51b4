"""Measures what the engine's own modules do with positions, before they have weights."""

import inspect
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_attn_plugin.engine.audit.positions.modules import CacheLength
from vllm_attn_plugin.engine.layers import BuiltLayer
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.kernels.liveness import require_live
from vllm_attn_plugin.models.positions.response import (
    TOKENS,
    Response,
    is_norm,
    marked_projection,
    replacing_forward,
)
from vllm_attn_plugin.models.tables import fill_tables
from vllm_attn_plugin.models.weightless import CPU, Weightless

# `explain` computes the tables on the host, where ten million positions would take gigabytes.
MOST_WEIGHTLESS_POSITIONS = 2**18


class _AttendedError(BaseException):
    """Ends a decoder layer once it has called its attention layer. Models' own handlers must not catch it."""


class _DoneError(BaseException):
    """Ends a run once each layer is measured."""


class EngineRun:
    """Runs a model up to the attention of each decoder layer. No expert, backend or cache is touched."""

    def __init__(self, config: VllmConfig, model: Any, built: dict[str, BuiltLayer]) -> None:
        self.config, self.model, self.built = config, model, built
        self.layers = {name: config.compilation_config.static_forward_context[name] for name in built}
        self.is_weightless = torch.get_default_device().type == "meta"
        self.device = CPU if self.is_weightless else torch.get_default_device()
        self.length = config.model_config.max_model_len
        if self.is_weightless:
            self.length = min(self.length, MOST_WEIGHTLESS_POSITIONS)
            fill_tables(model, MOST_WEIGHTLESS_POSITIONS)
        self.uses_transformers = config.model_config.using_transformers_backend()
        self.decoder_layers = dict(self._decoder_layers())  # with the names of their attention layers
        self.embedding_rows: int | None = None  # of a table of position embeddings that proved too short
        self._head_size, self._first_row = 1, 0
        self._attended: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def responses(self, positions: torch.Tensor, first_row: int = 0) -> dict[str, Response]:
        """By layer, the responses that could be measured.

        Each of `positions` must be in the model's tables. With `first_row`, transformers' blocks are told
        that so many tokens come before these, as if they lay that far into a step.
        """
        self._first_row = first_row
        ranks, self._attended = self.config.parallel_config.data_parallel_size, {}
        # With the other data-parallel ranks' sizes, the context does not wait for those ranks.
        sizes = torch.full((ranks,), TOKENS, dtype=torch.int32, device=CPU)
        try:
            with (
                suppress(_DoneError),
                torch.no_grad(),
                set_forward_context(None, self.config, TOKENS, sizes, skip_compiled=True),
                replacing_forward(dict(self._stubs())),
                self.device,
                Weightless(keeps_values=True) if self.is_weightless else nullcontext(),
            ):
                self.model.forward(**self._inputs(positions))
        except Exception as error:  # a model may raise anything, and our stubs may be to blame
            require_live(self.device, error)
            logger.debug("vllm-attn-plugin: measuring positions failed.", exc_info=True)
        found = {name: Response.of(positions, *pair) for name, pair in self._attended.items()}
        return {name: response for name, response in found.items() if response}

    def _inputs(self, positions: torch.Tensor) -> dict[str, Any]:
        model, dtype = self.config.model_config, self.config.model_config.dtype
        is_first = get_pp_group().is_first_rank
        handed_on = (
            None if is_first else self.model.make_empty_intermediate_tensors(TOKENS, dtype, self.device)
        )
        embeddings = torch.zeros(TOKENS, model.get_inputs_embeds_size(), dtype=dtype)
        inputs = {
            "input_ids": torch.zeros(TOKENS, dtype=torch.long),
            "positions": (positions if model.uses_mrope else positions[0]).to(self.device, copy=True),
            "intermediate_tensors": handed_on,
            "inputs_embeds": embeddings if model.is_multimodal_model else None,
        }
        parameters = inspect.signature(self.model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {name: value for name, value in inputs.items() if takes_any or name in parameters}

    def _stubs(self) -> Iterator[tuple[torch.nn.Module, Any]]:
        """Each module's replacement for `forward`. A later entry for a module overrides an earlier one."""
        for module in self.model.modules():
            if isinstance(module, LinearBase | torch.nn.Linear | Conv1D):
                yield module, partial(self._project, module)
            elif isinstance(module, torch.nn.Embedding | VocabParallelEmbedding):
                yield module, partial(self._embed, module)
            elif is_norm(module):
                yield module, _unnormalised
            elif type(module).__name__.endswith("Indexer") and hasattr(module, "indexer_op"):
                yield module, lambda *args, **kwargs: None
        for name, layer in self.layers.items():
            yield layer, partial(self._attend, name)
        for decoder_layer, own in self.decoder_layers.items():
            yield decoder_layer, partial(self._run_layer, decoder_layer.forward, own)
            for child in filter(_is_other_mixer, decoder_layer.children()):
                yield child, _first_states

    def _decoder_layers(self) -> Iterator[tuple[torch.nn.Module, list[str]]]:
        names = {layer: name for name, layer in self.layers.items()}
        for stack in _stacks(self.model, set(names)):
            for index, decoder_layer in enumerate(stack):
                own = [names[each] for each in decoder_layer.modules() if each in names]
                # Before vLLM 0.30, the Transformers backend keeps attention layers outside of the model.
                own = own or [name for name, built in self.built.items() if built.id.index == index]
                yield decoder_layer, own

    def _project(self, linear: Any, states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(linear, LinearBase):
            width = linear.nf if isinstance(linear, Conv1D) else linear.out_features
        elif isinstance(linear, RowParallelLinear) or getattr(linear, "gather_output", False):
            width = linear.output_size
        else:
            width = getattr(linear, "output_size_per_partition", linear.output_size)
        dtype = self.config.model_config.dtype
        marks = marked_projection(states.shape[:-1], width, self._head_size, dtype).to(self.device)
        return (marks, None) if getattr(linear, "return_bias", False) else marks

    def _embed(self, table: Any, indices: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        rows = getattr(table, "org_vocab_size", table.num_embeddings)
        if not indices.is_meta and (beyond := int(indices.max()) + 1 - rows) > 0:
            self.embedding_rows = self.length - beyond
        return torch.zeros(*indices.shape, table.embedding_dim, dtype=self.config.model_config.dtype)

    def _run_layer(self, forward: Any, own: list[str], *args: Any, **kwargs: Any) -> Any:
        if waiting := [name for name in own if name not in self._attended]:
            self._head_size = self.built[waiting[0]].spec.head_size
            kwargs = CacheLength(self._first_row).given_in(kwargs) if self._first_row else kwargs
            with suppress(_AttendedError):
                return forward(*args, **kwargs)
        states = _first_states(*args, **kwargs)
        return (states, states) if "residual" in inspect.signature(forward).parameters else states

    def _attend(self, name: str, query: torch.Tensor, key: torch.Tensor | None, *more: Any, **_: Any) -> None:
        size = self.built[name].spec.head_size
        if self.built[name].spec.latent:  # it is given a latent, and then the channels of a key that rotate
            rotated = more[0].flatten(1)
            key = torch.cat([rotated.new_ones(len(rotated), size - rotated.shape[1]), rotated], 1)
        if self.layers[name].kv_sharing_target_layer_name or key is None:  # its keys are another layer's
            key = query
        if not (query.is_meta or key.is_meta) and len(query) == TOKENS:
            self._attended[name] = query.reshape(TOKENS, -1)[:, :size], key.reshape(TOKENS, -1)[:, :size]
        raise _DoneError if len(self._attended) == len(self.layers) else _AttendedError


def _stacks(model: Any, layers: set[torch.nn.Module]) -> list[torch.nn.ModuleList]:
    """The outermost lists of decoder layers."""

    def under(module: Any, is_attention: Any) -> Iterator[torch.nn.ModuleList]:
        if not isinstance(module, torch.nn.ModuleList):
            for child in module.children():
                yield from under(child, is_attention)
        elif any(map(is_attention, module.modules())):
            yield module

    found = list(under(model, layers.__contains__))
    return found or list(under(model, lambda module: hasattr(module, "layer_idx")))


def _is_other_mixer(module: torch.nn.Module) -> bool:
    """Whether this is a state-space or linear layer, which some models run beside attention."""
    inner = [each for each in module.modules() if isinstance(each, AttentionLayerBase)]
    return bool(inner) and not any(isinstance(each, Attention | MLAAttention) for each in inner)


def _first_states(*args: Any, **kwargs: Any) -> torch.Tensor:
    given = (kwargs.get("hidden_states"), *args, *kwargs.values())
    return next(each for each in given if torch.is_tensor(each) and each.is_floating_point())


def _unnormalised(states: torch.Tensor, residual: torch.Tensor | None = None, **_: Any) -> Any:
    return states if residual is None else (states, residual)

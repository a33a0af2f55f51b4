"""Compares what the engine serves with the whole reference model, which has to fit the host in float32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch
from torch.nn.functional import normalize

from vllm_attn_plugin.blocks.block_call import own_attention
from vllm_attn_plugin.blocks.indexing import Indexing
from vllm_attn_plugin.blocks.record import RowFile
from vllm_attn_plugin.blocks.reference import Deployment
from vllm_attn_plugin.blocks.rounding import Rounding
from vllm_attn_plugin.blocks.weights import Weights
from vllm_attn_plugin.models.following import UNFOLLOWED, follow
from vllm_attn_plugin.models.indexed_run import indexers, is_indexed
from vllm_attn_plugin.models.interception import (
    TYPE_ARGUMENTS,
    computed_mask,
    intercepting,
    masks_for_generate,
)
from vllm_attn_plugin.models.isolation import IsolatedError
from vllm_attn_plugin.models.tables import constructed_again, fill_tables, remember_arguments
from vllm_attn_plugin.models.weightless import CPU, META

# The engine may be FLOOR from the exact result, plus FACTOR times as far as the reference is when it rounds
# alike.
FLOOR, FACTOR = 1e-3, 4
# A router's choice can turn on a rounding, which moves the answer more than the rounding does.
_EXPERTS_FACTOR = 3


class TooLargeError(IsolatedError):
    """The whole model does not fit the host."""


@dataclass(frozen=True)
class Answer:
    topic: str
    task: str  # "generate", or vLLM's pooling task
    inputs: dict[str, torch.Tensor]  # for the reference
    values: torch.Tensor  # what was served: for generation, the log-probabilities of `likeliest`
    likeliest: torch.Tensor | None = None  # tokens, for each step
    states: RowFile | None = None  # a pooling model's last hidden states


@dataclass(frozen=True)
class AnswerResult:
    topic: str
    quantity: str
    tokens: int
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


def compare_answers(
    deployment: Deployment,
    rounding: Rounding,
    pooling: Callable[[torch.Tensor], torch.Tensor] | None,
    answers: Sequence[Answer],
) -> list[AnswerResult]:
    """`pooling` makes an embedding of hidden states, where the checkpoint says how."""
    if unfollowed := [each for each in deployment.disputes if each in UNFOLLOWED]:
        raise IsolatedError(f"transformers cannot run the rule that we follow under {unfollowed[0]}")
    model, quantised = _whole_model(deployment)
    found, text = [], model.config.get_text_config()
    is_latent = "kv_lora_rank" in vars(text) or is_indexed(model)
    for answer in answers:
        # The exact run rounds the cache too: the engine rounds the same keys in the same way.
        # It does not if its cache holds latents, which the reference has expanded by then.
        cache_alone = Rounding(None, None if is_latent else rounding.cache_dtype, rounding.cache_scales)
        expected = []
        for each in (cache_alone, rounding):
            with ExitStack() as stack:
                stack.enter_context(each.within(model, quantised))
                stack.enter_context(intercepting(model, computed_mask, partial(_attend, each)))
                for indexer in indexers(model) if is_indexed(model) else ():
                    stack.enter_context(Indexing(indexer, each, {}).whole())
                expected.append(dict(_expected(deployment, model, answer, pooling)))
        for quantity, exact in expected[0].items():
            served = _served(answer, quantity)
            found.append((answer, quantity, _gap(served, exact), _gap(expected[1][quantity], exact)))
    # A few numbers say little of the rounding, so all answers of one quantity share the largest estimate.
    noise = {quantity: max(each[3] for each in found if each[1] == quantity) for _, quantity, _, _ in found}
    is_routed = deployment.dtype != torch.float32 and any(
        "Experts" in type(m).__name__ for m in model.modules()
    )
    factor = FACTOR * (_EXPERTS_FACTOR if is_routed else 1)
    return [
        AnswerResult(
            answer.topic, quantity, answer.inputs["input_ids"].shape[1], gap, FLOOR + factor * noise[quantity]
        )
        for answer, quantity, gap, _ in found
    ]


def _whole_model(deployment: Deployment) -> tuple[Any, dict]:
    (model_class, config), files = deployment.reference()
    remember_arguments()
    with META:
        model = model_class._from_config(
            config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
        ).eval()
    # Loading holds the weights twice over, while transformers converts them.
    needed, free = 8 * model.num_parameters(), psutil.virtual_memory().available
    if needed > free:
        raise TooLargeError(
            f"the whole model needs {needed / 2**30:.0f} GiB on the host, which has {free / 2**30:.0f}"
        )
    fill_tables(model)
    for module in model.modules():
        if any(each.is_meta for each in module.buffers(recurse=False)):
            with suppress(KeyError):  # it was copied, not constructed. If its buffer is used, the run fails
                module._buffers.update(constructed_again(module)._buffers)
    follow(model, deployment.disputes)
    quantised = Weights(model, files).load("")
    # A weight that the checkpoint lacks, such as an unused pooler's, matters only if an answer shows it.
    for module in model.modules():
        for name, each in list(module.named_parameters(recurse=False)):
            if each.is_meta:
                setattr(module, name, torch.nn.Parameter(torch.full_like(each, torch.nan, device=CPU)))
    return model, quantised


def _attend(
    rounding: Rounding, eager: Any, module: Any, query: Any, key: Any, value: Any, *args: Any, **options: Any
) -> tuple:
    return own_attention(eager, module, *rounding.of_attention(query, key, value), *args, **options)


def _expected(
    deployment: Deployment, model: Any, answer: Answer, pooling: Any
) -> Iterator[tuple[str, torch.Tensor]]:
    inputs: dict[str, Any] = dict(answer.inputs)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs.pop("input_ids")
    elif deployment.has_spans:
        inputs |= masks_for_generate(
            model, {name: each for name, each in inputs.items() if name in TYPE_ARGUMENTS}, CPU
        )
    if answer.likeliest is not None:
        logits = _values(model(**inputs, use_cache=False).logits)[0, -len(answer.likeliest) :]
        yield "log-probabilities", logits.log_softmax(-1).gather(1, answer.likeliest)
        return
    states = _values(model.base_model(**inputs).last_hidden_state)[0]
    if answer.states and answer.states.width == states.shape[1]:
        yield "hidden states", normalize(states)
    if "classify" in answer.task and type(model).__name__.endswith("Classification"):
        if (
            (scores := model(**inputs).logits).isfinite().all()
        ):  # or else vLLM made the head from other weights
            yield "scores", scores.reshape(answer.values.shape)
    elif answer.task == "embed" and pooling:
        yield "embedding", normalize(pooling(states)[: len(answer.values)], dim=0)


def _values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.isnan().any():
        raise IsolatedError("the checkpoint lacks some of its reference's weights")
    return tensor


def _served(answer: Answer, quantity: str) -> torch.Tensor:
    if quantity == "hidden states" and answer.states:
        return normalize(answer.states.read(torch.arange(answer.states.count)))
    return normalize(answer.values, dim=0) if quantity == "embedding" else answer.values


def _gap(values: torch.Tensor, exact: torch.Tensor) -> float:
    """The median over tokens of each token's gap. In half precision a few tokens may go to other experts."""
    gaps = (values - exact).reshape(len(exact) if exact.dim() > 1 else 1, -1)
    return float(gaps.norm(dim=1).median()) if gaps.isfinite().all() else float("inf")

"""Compares a running engine's blocks and answers with its reference."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

from vllm_attn_plugin.blocks.answers import AnswerResult, TooLargeError, compare_answers
from vllm_attn_plugin.blocks.comparison import compare_blocks
from vllm_attn_plugin.blocks.judging import BlockResult
from vllm_attn_plugin.blocks.reference import Deployment, run_apart
from vllm_attn_plugin.blocks.rounding import Rounding
from vllm_attn_plugin.cli.output import one_line, progress
from vllm_attn_plugin.cli.verify import media, model_inputs
from vllm_attn_plugin.cli.verify.model_inputs import Input
from vllm_attn_plugin.cli.verify.request_run import RequestRun, Served
from vllm_attn_plugin.engine.audit.deployed_reading import checkpoint_of, stated_query_scaling
from vllm_attn_plugin.engine.audit.forecast import is_encoder
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.models.isolation import IsolatedError


@dataclass
class ModelCheck:
    blocks: list[BlockResult] = field(default_factory=list)
    answers: list[AnswerResult] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # by design, for its size
    requests: list[dict[str, Any]] = field(default_factory=list)


def compare(
    llm: Any, disputes: tuple[str, ...], users: list[Input], with_prompts: bool = False
) -> ModelCheck:
    """Compare on the user's inputs if there are any, and else on our own."""
    config, found = llm.llm_engine.vllm_config, ModelCheck()
    with TemporaryDirectory(prefix="vllm-attn-") as folder:
        inputs = users or list(_own_inputs(llm, found))
        progress("Recording its attention blocks...")
        outcomes = RequestRun(llm, Path(folder)).outcomes(inputs)
        for outcome in outcomes:
            _note(outcome, found, with_prompts)
        deployment = _deployment(config, disputes)
        records = [outcome.record for outcome in outcomes if outcome.record]
        try:
            found.blocks = run_apart(partial(compare_blocks, deployment, records, progress))
        except IsolatedError as error:
            found.not_run.append(f"the comparison of blocks, because its reference cannot be run: {error}")
            return found
        found.not_run += _not_compared(found.blocks)
        _compare_answers(config, deployment, outcomes, found)
    return found


def _not_compared(blocks: list[BlockResult]) -> list[str]:
    """One line for each reason that blocks were not compared, or only in part."""
    names = defaultdict(list)
    for block in blocks:
        for reason in [f": {block.detail}"] if block.ok is None else [f", {gap}" for gap in block.gaps]:
            names[reason].append(block.name)
    return [f"{len(alike)} of its blocks, such as {alike[0]}{reason}" for reason, alike in names.items()]


def _own_inputs(llm: Any, found: ModelCheck) -> Iterator[Input]:
    config = llm.llm_engine.vllm_config
    tokenizer = None if config.model_config.skip_tokenizer_init else llm.get_tokenizer()
    yield from model_inputs.own_inputs(config, tokenizer)
    modalities = media.modalities(llm)
    found.left_out += [f"No {each} was sent." for each in sorted(modalities - {"image", "audio"})]
    for topic, make in model_inputs.media_inputs(config, modalities):
        try:
            yield make()
        except Exception as error:  # a model's processor may raise anything
            found.not_run.append(f"{topic}, which could not be made: {one_line(error)}")


def _note(outcome: Served, found: ModelCheck, with_prompts: bool) -> None:
    given, answer, record = outcome.given, outcome.answer, outcome.record
    # An error may quote the prompt.
    said = (
        one_line
        if with_prompts or not given.is_users
        else lambda error: f"{type(error).__name__} (see --with-prompts)"
    )
    if outcome.error:
        listed, verb = (found.problems, "failed on") if outcome.has_failed else (found.not_run, "rejected")
        listed.append(f"the engine {verb} {given.topic}: {said(outcome.error)}")
    if outcome.media_error:
        found.not_run.append(f"{given.topic}, which transformers cannot prepare: {said(outcome.media_error)}")
    if answer and not answer.values.isfinite().all():
        found.problems.append(f"the answer to {given.topic} is not finite")
    if outcome.share < 1:
        found.left_out.append(
            f"On {given.topic}, only the first block of each kind and {outcome.share:.0%} of the others were "
            "recorded, to save disk space."
        )
    if record and given.follows and not record.steps[0].start:
        found.not_run.append(f"{given.topic}: the engine reused none of it")
    if record:
        steps = [list(step) for step in record.steps]
        tokens = {"token_ids": record.inputs["input_ids"][0].tolist()} if with_prompts else {}
        found.requests.append(
            {"input": given.topic, "prompt_tokens": record.prompt_length, "steps": steps} | tokens
        )


def _deployment(config: Any, disputes: tuple[str, ...]) -> Deployment:
    model, forecast = config.model_config, forecast_of(config)
    text, fields = model.hf_text_config, dict[str, Any]()
    if getattr(text, "is_causal", True) is False:
        fields["is_causal"] = False
    elif text.model_type in ("gemma", "gemma2") and is_encoder(config):
        # Eager attention overlooks their `use_bidirectional_attention`. Under `is_causal`, their window is
        # one
        # key wider.
        window = getattr(text, "sliding_window", None)
        fields |= {"is_causal": False} | ({"sliding_window": window - 1} if window else {})
    fields |= stated_query_scaling(model)
    has_spans = any(mask.spans for mask in forecast.reading.masks) or forecast.reading.prompt_type is not None
    return Deployment(checkpoint_of(model), _weights_folder(config), model.dtype, disputes, has_spans, fields)


def _weights_folder(config: Any) -> Path:
    model, loading = config.model_config, config.load_config
    if (folder := Path(model.model)).is_dir():
        return folder
    # The engine has fetched them already.
    return Path(
        download_weights_from_hf(
            model.model, loading.download_dir, ["*.safetensors", "*.bin"], model.revision
        )
    )


def _compare_answers(config: Any, deployment: Deployment, outcomes: list[Served], found: ModelCheck) -> None:
    answers = [
        each.answer
        for each in outcomes
        if each.answer and each.answer.inputs["input_ids"].shape[1] <= model_inputs.MOST_TOKENS
    ]
    blocks = [block for each in outcomes if each.record for block in each.record.blocks]
    cached = next((block for block in blocks if block.cache_dtype), None)
    rounding = Rounding(deployment.dtype, *((cached.cache_dtype, cached.cache_scales) if cached else ()))
    if not answers:
        found.left_out.append(
            f"No answer was compared: that takes a request of at most {model_inputs.MOST_TOKENS} tokens."
        )
        return
    progress("Comparing its answers...")
    try:
        found.answers = run_apart(
            partial(compare_answers, deployment, rounding, _pooling(config.model_config), answers)
        )
    except TooLargeError as error:
        found.left_out.append(f"The answers were only checked for NaN: {error}.")
    except IsolatedError as error:
        found.not_run.append(f"the comparison of answers with transformers: {error}")


def _pooling(model: Any) -> Any:
    """How hidden states become an embedding. None for a model with a head that only its own code knows."""
    if model.runner_type != "pooling" or model.is_multimodal_model:
        return None
    if not (model.convert_type == "embed" or model.architecture.endswith("Model")):
        return None
    from vllm.model_executor.models.adapters import _load_st_projector

    return partial(_pooled, model.pooler_config.seq_pooling_type, _load_st_projector(model))


def _pooled(kind: str, projector: torch.nn.Module | None, states: torch.Tensor) -> torch.Tensor:
    pooled = {"CLS": states[0], "LAST": states[-1], "MEAN": states.mean(0)}[kind]
    return pooled if projector is None else projector.float()(pooled)

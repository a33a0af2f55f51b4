"""Compares the engine's answers with those of the same model in transformers, which runs on the CPU."""

from inspect import signature
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from vllm_attn_plugin.cli.machine import load_vllm
from vllm_attn_plugin.cli.output import progress
from vllm_attn_plugin.kernels.cache import quantise
from vllm_attn_plugin.kernels.shape import FP8_DTYPES

# The engine may differ from transformers in float32 by FLOOR, plus ROUNDING_FACTOR times the error that
# transformers itself has when it runs with the engine's dtype and cache dtype.
FLOOR, ROUNDING_FACTOR = 1e-3, 4


class NoAnswersError(Exception):
    """transformers cannot give its answers. That says nothing of whether the engine's are right."""


class Answer(NamedTuple):
    """Hidden states, or else the log-probabilities of each step's likeliest tokens."""

    tokens: list[int]
    values: torch.Tensor
    likeliest: torch.Tensor | None = None


def compare(llm: Any, kv_dtypes: set[torch.dtype]) -> list[dict[str, Any]]:
    from vllm_attn_plugin.cli.verify.model_inputs import inputs_for

    config = llm.llm_engine.vllm_config
    model, stored = config.model_config, config.cache_config.cache_dtype
    if torch.uint8 in kv_dtypes:
        raise NoAnswersError(f"it cannot round keys as a {stored} cache does")
    try:
        inputs = list(inputs_for(config, llm.get_tokenizer()))
    except Exception as error:
        raise NoAnswersError from error
    ask = _generate if model.runner_type == "generate" else _encode
    answers = [ask(llm, each.prompt) for each in inputs]

    expected = {}
    like_engine = (model.dtype, next((each for each in FP8_DTYPES if each in kv_dtypes), None))
    for dtype, fp8 in dict.fromkeys([(torch.float32, None), like_engine]):
        progress(f"Running transformers in {dtype}{f', with a cache of {fp8}' * bool(fp8)}...")
        try:
            reference = _reference(config, dtype)
            expected[dtype, fp8] = [
                _expected(reference, answer, each.media, fp8)
                for answer, each in zip(answers, inputs, strict=True)
            ]
        except Exception as error:
            raise NoAnswersError from error
    rows = []
    for each, answer, exact, rounded in zip(
        inputs, answers, expected[torch.float32, None], expected[like_engine], strict=True
    ):
        gap = float((answer.values - exact).abs().max())
        allowed = FLOOR + ROUNDING_FACTOR * float((rounded - exact).abs().max())
        rows.append(
            {
                "input": each.topic,
                "tokens": len(answer.tokens),
                "error": gap,
                "allowed": allowed,
                "ok": gap <= allowed,
            }
        )
    return rows


def _generate(llm: Any, prompt: dict[str, Any]) -> Answer:
    from vllm_attn_plugin.cli.verify.model_inputs import ANSWER_TOKENS

    greedy = load_vllm().SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True, logprobs=4)
    (output,) = llm.generate(prompt, greedy, use_tqdm=False)
    steps = [list(step.items())[:4] for step in output.outputs[0].logprobs]
    return Answer(
        [*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]],
        torch.tensor([[entry.logprob for _, entry in step] for step in steps]),
        torch.tensor([[token for token, _ in step] for step in steps]),
    )


def _encode(llm: Any, prompt: dict[str, Any]) -> Answer:
    """A pooling model's last hidden states. Its output is no use: the two libraries' poolers differ."""
    states: list[torch.Tensor] = []

    def state(model: Any) -> Any:
        return model.pooler.register_forward_pre_hook(
            lambda pooler, args, kwargs: states.append((*args, kwargs.get("hidden_states"))[0].float().cpu()),
            with_kwargs=True,
        )

    (hook,) = llm.apply_model(state)
    task = next(task for task in llm.supported_tasks if task != "plugin")
    (output,) = llm.encode(prompt, pooling_task=task, use_tqdm=False)
    hook.remove()
    llm.reset_prefix_cache()
    return Answer(output.prompt_token_ids, torch.cat(states)[: len(output.prompt_token_ids)])


def _reference(config: Any, dtype: torch.dtype) -> torch.nn.Module:
    from vllm_attn_plugin.engine.audit.deployed_reading import checkpoint_of
    from vllm_attn_plugin.models.resolution import resolve_reference

    model, checkpoint = config.model_config, checkpoint_of(config.model_config)
    model_class, own_config = resolve_reference(checkpoint)
    reference = model_class.from_pretrained(
        checkpoint.name,
        config=own_config,
        revision=checkpoint.revision,
        token=checkpoint.token,
        cache_dir=config.load_config.download_dir,
        dtype=dtype,
        attn_implementation="eager",  # the only form that applies every score option: SDPA drops a soft cap
    )
    return reference if model.runner_type == "generate" else reference.base_model


@torch.no_grad()
def _expected(
    reference: Any, answer: Answer, media: dict[str, torch.Tensor], fp8: torch.dtype | None
) -> torch.Tensor:
    inputs = {
        "decoder_input_ids" if reference.config.is_encoder_decoder else "input_ids": torch.tensor(
            [answer.tokens]
        )
    }
    for name, tensor in media.items():
        if name.endswith("token_type_ids"):  # the answer is text
            inputs[name] = pad(tensor, (0, len(answer.tokens) - tensor.shape[1]))
        elif name not in ("input_ids", "attention_mask"):
            inputs[name] = tensor.to(reference.dtype) if tensor.is_floating_point() else tensor
    if fp8:  # transformers is renaming the cache's argument
        name = "cache" if "cache" in signature(reference.forward).parameters else "past_key_values"
        inputs[name] = _fp8_cache(reference.config, fp8)
    output = reference(**inputs)
    if answer.likeliest is None:
        return output.last_hidden_state[0].float()
    return output.logits[0, -len(answer.likeliest) :].float().log_softmax(-1).gather(1, answer.likeliest)


def _fp8_cache(config: Any, dtype: torch.dtype) -> Any:
    from transformers import DynamicCache, EncoderDecoderCache

    class RoundingCache(DynamicCache):
        def update(self, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            key, value = (quantise(rows, dtype, 1.0).to(rows.dtype) for rows in (key, value))
            return super().update(key, value, *args, **kwargs)

    if config.is_encoder_decoder:
        return EncoderDecoderCache(RoundingCache(config=config), RoundingCache(config=config))
    return RoundingCache(config=config)

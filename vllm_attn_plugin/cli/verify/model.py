"""A model in the engine against the same model in transformers, which runs on the CPU."""

from argparse import Namespace
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from vllm_attn_plugin.cli.machine import engine_arguments, load_vllm
from vllm_attn_plugin.cli.output import Report, UsageError, one_line, progress, table
from vllm_attn_plugin.cli.verify import bug_report

# The engine may be this far from transformers in float32, plus a multiple of the distance that
# transformers itself strays when it runs in the engine's dtype.
FLOOR, ROUNDING_FACTOR = 1e-3, 4


class Answer(NamedTuple):
    """Hidden states, or else the log-probabilities of each step's likeliest tokens."""

    tokens: list[int]
    values: torch.Tensor
    likeliest: torch.Tensor | None = None


def run(arguments: Namespace) -> Report:
    if arguments.kernel or arguments.device or arguments.full:
        raise UsageError(
            "--kernel, --device and --full are not for --model. Use --attention-backend instead."
        )
    bug_report.check_path(arguments.report)
    engine = engine_arguments(arguments.model, arguments.engine_flags)
    progress("Starting the engine...")
    try:
        data = _compare(engine)
    except Exception as error:  # whatever stops either side is the finding
        data = {"error": one_line(error, 1000)}
        report = Report(data, f"The comparison could not run: {data['error']}", ok=False)
    else:
        rows = [
            (
                row["input"],
                str(row["tokens"]),
                f"{row['error']:.2g}",
                f"{row['allowed']:.2g}",
                "ok" if row["ok"] else "FAILED",
            )
            for row in data["inputs"]
        ]
        title = f"{arguments.model} in {data['dtype']} on {', '.join(data['backends'])}, against transformers"
        text = f"{title}\n\n{table([('input', 'tokens', 'error', 'allowed', ''), *rows])}"
        report = Report(data, text, ok=all(row["ok"] for row in data["inputs"]))
    return bug_report.filed(report._replace(data={"model": arguments.model} | data), arguments.report)


def _compare(engine: Any) -> dict[str, Any]:
    from vllm_attn_plugin.cli.verify.model_inputs import MOST_TOKENS, inputs_for

    load_vllm().plugins.load_general_plugins()
    if engine.max_model_len is None:
        engine.max_model_len = min(engine.create_model_config().max_model_len, MOST_TOKENS)
    llm = load_vllm().LLM.from_engine_args(engine)
    config = llm.llm_engine.vllm_config
    model, inputs = config.model_config, list(inputs_for(config, llm.get_tokenizer()))
    ask = _generate if model.runner_type == "generate" else _encode
    answers = [ask(llm, each.prompt) for each in inputs]

    expected = {}
    for dtype in dict.fromkeys([torch.float32, model.dtype]):
        progress(f"Running transformers in {dtype}...")
        reference = _reference(model, dtype)
        expected[dtype] = [
            _expected(reference, *pair) for pair in zip(answers, (each.media for each in inputs), strict=True)
        ]
    rows = []
    for each, answer, exact, rounded in zip(
        inputs, answers, expected[torch.float32], expected[model.dtype], strict=True
    ):
        error = float((answer.values - exact).abs().max())
        allowed = FLOOR + ROUNDING_FACTOR * float((rounded - exact).abs().max())
        rows.append(
            {
                "input": each.topic,
                "tokens": len(answer.tokens),
                "error": error,
                "allowed": allowed,
                "ok": error <= allowed,
            }
        )
    layers = config.compilation_config.static_forward_context.values()
    backends = {layer.get_attn_backend().get_name() for layer in layers if hasattr(layer, "impl")}
    return {
        "dtype": str(model.dtype).removeprefix("torch."),
        "backends": sorted(backends) or ["its workers"],
        "inputs": rows,
    }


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
    """The last hidden states, since poolers and heads differ between the two libraries."""
    states: list[torch.Tensor] = []

    def record(model: Any) -> Any:
        return model.pooler.register_forward_pre_hook(
            lambda pooler, args, kwargs: states.append((*args, kwargs.get("hidden_states"))[0].float().cpu()),
            with_kwargs=True,
        )

    (hook,) = llm.apply_model(record)
    task = next(task for task in llm.supported_tasks if task != "plugin")
    (output,) = llm.encode(prompt, pooling_task=task, use_tqdm=False)
    hook.remove()
    llm.reset_prefix_cache()
    return Answer(output.prompt_token_ids, torch.cat(states)[: len(output.prompt_token_ids)])


def _reference(model: Any, dtype: torch.dtype) -> torch.nn.Module:
    import transformers

    kind = "AutoModel"
    if model.is_encoder_decoder:
        kind = "AutoModelForSpeechSeq2Seq"
    elif model.runner_type == "generate":
        kind = "AutoModelForImageTextToText" if model.is_multimodal_model else "AutoModelForCausalLM"
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    # Only the eager form applies every score option: SDPA drops a soft cap.
    options = {
        "revision": model.revision,
        "trust_remote_code": model.trust_remote_code,
        "attn_implementation": "eager",
    }
    return getattr(transformers, kind).from_pretrained(model.model, dtype=dtype, **options, **overrides)


@torch.no_grad()
def _expected(reference: Any, answer: Answer, media: dict[str, torch.Tensor]) -> torch.Tensor:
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
    output = reference(**inputs)
    if answer.likeliest is None:
        return output.last_hidden_state[0].float()
    return output.logits[0, -len(answer.likeliest) :].float().log_softmax(-1).gather(1, answer.likeliest)

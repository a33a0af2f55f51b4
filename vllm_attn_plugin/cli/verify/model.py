"""`vllm-attn verify MODEL`: probes a model's layers, and compares its blocks and its answers."""

import json
import os
from argparse import Namespace
from collections.abc import Iterator
from math import isfinite
from typing import Any

from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.blocks.judging import BlockResult
from vllm_attn_plugin.cli.machine import load_vllm, start_up_error
from vllm_attn_plugin.cli.output import Report, UsageError, progress
from vllm_attn_plugin.cli.serve_line import advice_for, engine_arguments
from vllm_attn_plugin.cli.verify import bug_report
from vllm_attn_plugin.cli.verify.model_inputs import Input, users_inputs
from vllm_attn_plugin.cli.verify.verdict import report_text, verdict

# Start-up would stop at these. They are reported, and the comparison goes on to find the block.
_LIFTED = ("wrong_layer", "unlike_reference")


def run(arguments: Namespace) -> Report:
    if arguments.kernel or arguments.device or arguments.full or arguments.time_limit:
        raise UsageError(
            "--kernel, --device, --full and --time-limit are not for a model. "
            "Choose its kernel with --attention-backend."
        )
    bug_report.check_path(arguments.report)
    users = list(users_inputs(arguments.request))
    if arguments.stock:  # workers inherit these
        os.environ.update({settings.SKIP_VARIABLE: settings.ALL, settings.BACKEND_VARIABLE: settings.AUTO})
    elif settings.backend() == settings.OFF:
        raise UsageError(
            f"{settings.BACKEND_VARIABLE}=off hides the model's layers from the probe. "
            "Unset it, or pass --stock to test vLLM with nothing mended or replaced."
        )
    engine, serving = engine_arguments(arguments.serve_line)
    if arguments.stock and "PLUGIN_" in str(engine.attention_backend).upper():
        raise UsageError(f"--stock conflicts with --attention-backend {engine.attention_backend}.")
    if users and engine.load_format == "dummy":
        raise UsageError("--request needs the model's weights. Leave --load-format dummy out.")
    data = {"model": engine.model, "stock": arguments.stock, "reproduce": bug_report.reproduction(engine)}
    # Users also run this command to settle the refusal of an untested release.
    for name in (*_LIFTED, *[releases.REFUSAL] * bool(releases.untested(*releases.NEWEST_TESTED))):
        settings.also_skip(name)
    progress("Starting the engine...")
    try:
        data |= _verify(engine, [each.under(serving) for each in users], arguments.with_prompts)
    except Exception as error:  # whatever stops the engine is the finding
        data["error"] = " ".join(start_up_error(error).split())[:1000] + advice_for(engine)
        return bug_report.filed(
            Report(data, f"The engine failed: {data['error']}", ok=False), arguments.report
        )
    data["verdict"] = verdict(data)
    is_wrong = data["problems"] or data["first_wrong"] or not all(row["ok"] for row in data["inputs"])
    report = Report(data, report_text(data), False if is_wrong else None if data["not_run"] else True)
    return bug_report.filed(report, arguments.report)


def _verify(engine: Any, users: list[Input], with_prompts: bool) -> dict[str, Any]:
    load_vllm().plugins.load_general_plugins()
    from vllm_attn_plugin.cli.verify import in_worker, model_check

    has_weights, left_out = engine.load_format != "dummy", []
    if engine.data_parallel_size > 1:
        left_out.append(f"Of {engine.data_parallel_size} data-parallel ranks, one was started.")
        engine.data_parallel_size, engine.data_parallel_size_local = 1, None
    if engine.speculative_config:  # a step's positions would not be known until after it
        engine.async_scheduling = False
    llm = load_vllm().LLM.from_engine_args(engine)
    config = llm.llm_engine.vllm_config
    progress("Probing its layers...")
    ranks = llm.collective_rpc(in_worker.probe_and_report)
    layers, problems, not_run, disputes = (
        [each for rank in ranks for each in rank[key]]
        for key in ("layers", "problems", "not_run", "disputes")
    )
    found = (
        model_check.compare(llm, tuple(set(disputes)), users, with_prompts)
        if has_weights
        else model_check.ModelCheck()
    )
    if has_weights and not (found.blocks or found.not_run or found.problems):
        not_run.append("the comparison of blocks: none was found in the engine's model")
    return {
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "graphs": bool(config.compilation_config.mode or config.compilation_config.cudagraph_mode),
        "backends": sorted({layer["backend"] for layer in layers}),
        "config": json.loads(config.model_config.hf_config.to_json_string()),
        "layers": layers,
        "blocks": list(map(_block_data, found.blocks)),
        "first_wrong": next((block.name for block in found.blocks if block.ok is False), None),
        "inputs": [
            {
                "input": each.topic,
                "quantity": each.quantity,
                "tokens": each.tokens,
                "error": _finite(each.error),
                "allowed": each.allowed,
                "ok": each.ok,
            }
            for each in found.answers
        ],
        "requests": found.requests,
        "weights": has_weights,
        "problems": list(dict.fromkeys([*_first_of_each_kind(layers, "failed"), *problems, *found.problems])),
        "not_run": list(dict.fromkeys([*_first_of_each_kind(layers, "not_run"), *not_run, *found.not_run])),
        "left_out": left_out + found.left_out,
    }


def _block_data(block: BlockResult) -> dict[str, Any]:
    return {
        "name": block.name,
        "error": _finite(block.error),
        "allowed": block.allowed,
        "ok": block.ok,
        "request": block.request,
        "position": block.position,
        "phases": list(block.phases),
        "rows": block.reached,
        "text": block.is_text,
        "detail": block.detail,
    }


def _finite(error: float | None) -> float | None:
    return error if error is not None and isfinite(error) else None  # JSON has no NaN


def _first_of_each_kind(layers: list[dict[str, Any]], result: str) -> Iterator[str]:
    seen = set()
    for layer in layers:
        if layer["probe"] == result and (kind := (layer["attention"], layer["kernel"])) not in seen:
            seen.add(kind)
            yield f"{_short_name(layer['name'])}{',' if result == 'failed' else ':'} {layer['detail']}"


def _short_name(name: str) -> str:
    """`layer 3` for a decoder's `model.layers.3.self_attn.attn`."""
    numbers = [part for part in name.split(".") if part.isdecimal()]
    is_plain = len(numbers) == 1 and not any(word in name for word in ("encoder_attn", "cross", "draft"))
    return f"layer {numbers[0]}" if is_plain else name

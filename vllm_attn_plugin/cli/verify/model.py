"""`vllm-attn verify --model`: probes a model's layers, and compares its answers with transformers."""

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.cli.machine import engine_arguments, load_vllm, start_up_error
from vllm_attn_plugin.cli.output import Report, UsageError, one_line, progress, table
from vllm_attn_plugin.cli.verify import answers, bug_report

_VERDICTS = {"passed": "ok", "failed": "FAILED", "not_run": "not run"}


def run(arguments: Namespace) -> Report:
    if arguments.kernel or arguments.device or arguments.full or arguments.time_limit:
        raise UsageError(
            "--kernel, --device, --full and --time-limit are not for --model. "
            "Choose its kernel with --attention-backend."
        )
    bug_report.check_path(arguments.report)
    if arguments.stock:  # workers inherit these
        os.environ.update({settings.SKIP_VARIABLE: settings.ALL, settings.BACKEND_VARIABLE: settings.AUTO})
    elif settings.backend() == settings.OFF:
        raise UsageError(
            f"{settings.BACKEND_VARIABLE}=off hides the model's layers from the probe. "
            "Unset it, or pass --stock to test vLLM with nothing mended or replaced."
        )
    if releases.untested(*releases.NEWEST_TESTED):  # users run this command to settle that refusal
        settings.also_skip(releases.REFUSAL)
    engine = engine_arguments(arguments.model, arguments.engine_flags)
    if arguments.stock and "PLUGIN_" in str(engine.attention_backend).upper():
        raise UsageError(f"--stock conflicts with --attention-backend {engine.attention_backend}.")
    data = {"model": arguments.model, "stock": arguments.stock}
    progress("Starting the engine...")
    try:
        data |= _verify(engine)
    except Exception as error:  # whatever stops the engine is the finding
        data["error"] = " ".join(start_up_error(error).split())[:1000]
        report = Report(data, f"The engine failed: {data['error']}", ok=False)
    else:
        is_wrong = data["problems"] or not all(row["ok"] for row in data["inputs"])
        report = Report(data, _text(data), False if is_wrong else None if data["not_run"] else True)
    return bug_report.filed(report, arguments.report)


def _verify(engine: Any) -> dict[str, Any]:
    load_vllm().plugins.load_general_plugins()
    from vllm_attn_plugin.cli.verify import in_worker, model_inputs

    has_weights = engine.load_format != "dummy"
    if has_weights and engine.max_model_len is None:
        engine.max_model_len = min(engine.create_model_config().max_model_len, model_inputs.MOST_TOKENS)
    llm = load_vllm().LLM.from_engine_args(engine)
    progress("Probing its layers...")
    ranks = llm.collective_rpc(in_worker.probe_and_report)
    layers = [layer for rank in ranks for layer in rank["layers"]]
    problems = [
        *_first_of_each_kind(layers, "failed"),
        *(each for rank in ranks for each in rank["problems"]),
    ]
    not_run = [*_first_of_each_kind(layers, "not_run"), *(each for rank in ranks for each in rank["not_run"])]
    rows = []
    if has_weights:
        try:
            rows = answers.compare(llm, {each for rank in ranks for each in rank["kv_dtypes"]})
        except answers.NoAnswersError as error:
            not_run.append(f"the comparison with transformers: {one_line(error.__cause__ or error, 1000)}")
    return {
        "dtype": str(llm.llm_engine.vllm_config.model_config.dtype).removeprefix("torch."),
        "backends": sorted({layer["backend"] for layer in layers}),
        "layers": layers,
        "inputs": rows,
        "weights": has_weights,
        "problems": list(dict.fromkeys(problems)),
        "not_run": list(dict.fromkeys(not_run)),
    }


def _first_of_each_kind(layers: list[dict[str, Any]], verdict: str) -> Iterator[str]:
    seen = set()
    for layer in layers:
        if layer["probe"] == verdict and (kind := (layer["attention"], layer["kernel"])) not in seen:
            seen.add(kind)
            yield f"{_short_name(layer['name'])}{',' if verdict == 'failed' else ':'} {layer['detail']}"


def _short_name(name: str) -> str:
    """`layer 3` for a decoder's `model.layers.3.self_attn.attn`."""
    numbers = [part for part in name.split(".") if part.isdecimal()]
    is_plain = len(numbers) == 1 and not any(word in name for word in ("encoder_attn", "cross", "draft"))
    return f"layer {numbers[0]}" if is_plain else name


def _text(data: dict[str, Any]) -> str:
    # Ranks that agree on a layer count it once.
    routes = dict.fromkeys(
        (layer["name"], layer["attention"], _runs_on(layer), _VERDICTS[layer["probe"]])
        for layer in data["layers"]
    )
    kinds = [(str(count), *kind) for kind, count in Counter(route[1:] for route in routes).items()]
    parts = [
        f"{data['model']} in {data['dtype']}" + ", with nothing mended or replaced" * data["stock"],
        table([("layers", "attention", "runs on", "probe"), *kinds]),
    ]
    if data["inputs"]:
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
        parts.append(table([("against transformers", "tokens", "error", "allowed", ""), *rows]))
    elif not data["weights"]:
        parts.append("With dummy weights, no answer is compared with transformers.")
    for title, lines in (("Wrong", data["problems"]), ("Not run", data["not_run"])):
        parts += ["\n  ".join([f"{title}:", *lines])] if lines else []
    return "\n\n".join(parts)


def _runs_on(layer: dict[str, Any]) -> str:
    notes = [f"fell back from {layer['fell_back_from']}"] if layer["fell_back_from"] else []
    notes += [f"mended: {', '.join(layer['mends'])}"] if layer["mends"] else []
    return layer["kernel"] + f" ({'; '.join(notes)})" * bool(notes)

"""`vllm-attn explain`: a model's rules and the kernels that would serve them, from its config alone."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.machine import engine_arguments
from vllm_attn_plugin.cli.output import Report
from vllm_attn_plugin.kernels.route import choose_route, get_kernel
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.visibility.features import Feature
from vllm_attn_plugin.visibility.reference import dense_mask
from vllm_attn_plugin.visibility.rule import Visibility

if TYPE_CHECKING:
    from vllm_attn_plugin.engine.model_rules import LayerKind

# The drawing's sizes, which stand for the model's own.
TOKENS, WINDOW, IMAGE, PROMPT = 12, 4, (3, 9), 3


def run(arguments: Namespace) -> Report:
    data = {"model": arguments.model}
    try:
        engine = engine_arguments(arguments.model, arguments.engine_flags)
        engine.skip_tokenizer_init = True
        config = engine.create_engine_config()
        kinds = _kinds(config)
    except (ValueError, RuntimeError, AssertionError) as error:
        message = _start_up_error(error)
        return Report(data | {"error": message}, f"Start-up would fail.\n{message}", ok=False)
    data |= {"architecture": config.model_config.architecture, "layers": kinds}
    parts = list(map(_text, kinds)) or ["It has no dense attention layer, so its attention is left to vLLM."]
    return Report(data, "\n\n".join([f"{data['model']} ({data['architecture']})", *parts]))


def _kinds(config: Any) -> list[dict[str, Any]]:
    from vllm.platforms import current_platform

    from vllm_attn_plugin.engine.model_rules import layer_kinds
    from vllm_attn_plugin.engine.selection import choose

    kernel, reason = None, f"{settings.BACKEND_VARIABLE}=off"
    if settings.backend() != settings.OFF:
        choice = choose(config)
        kernel, reason = choice.kernel, choice.reason
    device = torch.device(current_platform.device_type)
    return [_describe(kind) | _server(kind.spec, kernel, reason, device) for kind in layer_kinds(config)]


def _start_up_error(error: Exception) -> str:
    # vLLM validates through pydantic, which buries the message in a dump of the configuration.
    if hasattr(error, "errors"):
        return "\n".join(each["msg"].removeprefix("Value error, ") for each in error.errors())
    return f"{type(error).__name__}: {error}"


def _describe(kind: "LayerKind") -> dict[str, Any]:
    spec = kind.spec
    if spec.num_heads % spec.num_kv_heads:
        raise ValueError(f"{spec.num_kv_heads} KV heads do not divide {spec.num_heads} heads")
    return {
        "name": kind.name,
        "count": kind.count,
        "heads": spec.num_heads,
        "kv_heads": spec.num_kv_heads,
        "head_size": spec.head_size,
        "window": spec.mask.window,
        "clamp_spans": spec.mask.clamp_spans,
        "features": [feature.value for feature in Feature if feature in spec.features],
        "grids": {caption: _grid(rule) for caption, rule in _examples(spec).items()},
    }


def _server(spec: LayerSpec, name: str | None, reason: str, device: torch.device) -> dict[str, str | None]:
    if name is None:
        return {"kernel": None, "reason": reason}
    kernel = get_kernel(name)
    layer = spec.shape(kernel, device)
    if refusal := kernel.refusal(layer, spec.features):
        reason = f"the {name} kernel cannot run all of this rule: {refusal}"
    return {"kernel": choose_route(kernel, layer, spec.features, strict=False).kernel.name, "reason": reason}


def _examples(spec: LayerSpec) -> dict[str, Visibility]:
    features, notes = spec.features, []
    options: dict[str, Any] = {"clamp_spans": spec.mask.clamp_spans}
    if spec.mask.window is not None:
        options["window"] = min(spec.mask.window, WINDOW)
        notes.append(f"a window of {options['window']}")
    if Feature.SPANS in features:
        options["spans"] = [IMAGE]
        notes.append(f"an image at {IMAGE[0]}..{IMAGE[1] - 1}")
    if Feature.PREFIX in features:
        options["prefix"] = PROMPT
        notes.append(f"a prompt of {PROMPT}")
    rows = TOKENS // 3 if spec.cached and Feature.CAUSAL not in features else TOKENS  # cross attention
    drawn = f", drawn with {' and '.join(notes)}" if notes else ""
    return {
        f"{feature.name.lower()}{drawn}": Visibility(
            rows, TOKENS, causal=feature is Feature.CAUSAL, **options
        )
        for feature in (Feature.CAUSAL, Feature.BIDIRECTIONAL)
        if feature in features
    }


def _grid(rule: Visibility) -> list[str]:
    return ["".join("#" if seen else "." for seen in row) for row in dense_mask(rule).tolist()]


def _text(kind: dict[str, Any]) -> str:
    rule = ", ".join(kind["features"]).replace(Feature.WINDOW.value, f"a window of {kind['window']}", 1)
    server = f"the {kind['kernel']} kernel" if kind["kernel"] else "vLLM's own backend"
    lines = [
        f"{kind['count']} x {kind['name']}, {kind['heads']}/{kind['kv_heads']} heads of {kind['head_size']}",
        f"  rule: {rule}{', clamped to the window' * kind['clamp_spans']}",
        f"  runs on {server}, because {kind['reason']}",
    ]
    for caption, grid in kind["grids"].items():
        lines += [f"  {caption} (rows are queries; # is a key that the row sees):"]
        lines += [f"    {' '.join(row)}" for row in grid]
    return "\n".join(lines)

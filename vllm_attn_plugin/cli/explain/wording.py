"""Turns the data of `vllm-attn explain` into text."""

from math import isclose
from typing import Any

from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.visibility.features import Feature


def rule_text(spec: LayerSpec) -> str:
    mask, scores = spec.mask, spec.scores
    words = {Feature.WINDOW: f"a window of {mask.window}", Feature.SOFTCAP: f"a soft cap of {scores.softcap}"}
    parts = [words.get(feature, feature.value) for feature in Feature if feature in spec.features]
    unusual_scale = scores.scale is not None and not isclose(scores.scale, spec.head_size**-0.5)
    more = {
        "clamped to the window": mask.clamp_spans and mask.spans,
        f"chunks of {mask.chunk}": mask.chunk,
        "a bidirectional prompt": mask.bidirectional_prompt,
        f"a scale of {scores.scale or 0:.4g}": unusual_scale,
    }
    parts += [str(spec.latent)] if spec.latent else []
    return ", ".join([*parts, *(text for text, applies in more.items() if applies)])


def report_text(data: dict[str, Any]) -> str:
    where = f" on {data['platform']}" if data["platform"] else ""
    head = [f"{data['model']} ({data['architecture']}){where}"]
    if data["checked"]:
        verdict = "differ as follows." if data["findings"] else "agree."
        source = data["checked_against"].replace("its", "the model's", 1) + "," * (
            "," in data["checked_against"]
        )
        head.append(f"Checked: {source} and the layers that vLLM builds {verdict}")
    else:
        head.append(f"UNCHECKED: {data['unchecked_reason'].rstrip('.')}.")
    head += [
        f"  NOT COMPARED: {name}. It could not be read from the model's code."
        for name in data["not_compared"]
        if name not in data["left_to_verify"]
    ]
    lists = {"compared": data["compared"], "left to `vllm-attn verify --model`": data["left_to_verify"]}
    head += [f"  {title}: {', '.join(names)}." for title, names in lists.items() if names]
    head += [f"  {each['outcome']} ({each['name']}): {each['text']}." for each in data["findings"]]
    parts = list(map(_kind_text, data["layers"]))
    nothing = "Its attention is left to vLLM."
    return "\n\n".join(["\n".join(head), *(parts or [nothing])])


def _kind_text(kind: dict[str, Any]) -> str:
    server = f"the {kind['kernel']} kernel" if kind["kernel"] else "vLLM's own backend"
    if kind["corrections"]:
        server += f", mended by {' and '.join(kind['corrections'])}"
    lines = [
        f"{kind['count']} x {kind['name']}, {kind['heads']}/{kind['kv_heads']} heads of {kind['head_size']}",
        f"  rule: {kind['rule']}",
    ]
    if kind["built"]:
        lines += [f"  the model asks for: {kind['asked'] or 'not known'}", f"  vLLM builds: {kind['built']}"]
    lines += [f"  stock alone: {fault}" for fault in kind["stock_faults"]]
    lines.append(f"  runs on {server}, because {kind['reason']}")
    if kind["lost"]:
        lines.append(f"  costs {', '.join(kind['lost'])}")
    elif kind["corrections"]:
        lines.append("  keeps stock's graphs and speculation")
    elif kind["kernel"] is None:
        lines.append("  keeps stock's graphs, speculation and quantised caches")
    else:
        lines.append("  costs no feature of this deployment")
    for caption, grid in kind["grids"].items():
        lines += [f"  {caption} (rows are queries; # is a key that the row sees):"]
        lines += [f"    {' '.join(row)}" for row in grid]
    return "\n".join(lines)

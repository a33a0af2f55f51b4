"""docs/reference/architectures.md, from the results."""

import re
from collections import Counter
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

from tools.sweep import configs, results
from tools.sweep.reasons import NO_ATTENTION, REASONS

MEANINGS = {
    "matches": "Its layers match its reference, and it gives transformers' answers. So does vLLM alone",
    "mended": "vLLM builds other attention. With the named mends it gives transformers' answers",
    "refused": "Start-up ends in the named refusal",
    "disputed": "The references disagree. [model-rules.md](../model-rules.md) says which we follow, and why",
    "unchecked": "Its layers could not be compared, and start-up says so",
    "not run": "The sweep could not run it on the CPU. That says nothing about an accelerator",
    "differs": "It differs and nothing says so. This is a bug in the plugin",
    "false alarm": "It was mended or refused, though vLLM alone is right. This is a bug in the plugin",
    "unproven": "It was mended, and then could not run. That too fails the sweep",
}
TEMPLATE = Path(__file__).with_name("page_template.md")


def render(finished):
    defaults = [result for result in finished if result.variant == "default"]
    unread = [result for result in defaults if result.served.unread]
    counts = Counter(result.status for result in finished)
    compared = [result for result in finished if result.status != "not run"]
    rotating = [result for result in defaults if result.served.rotation]
    left = [result.architecture for result in rotating if result.served.rotation != "compared"]
    return TEMPLATE.read_text().format(
        vllm=version("vllm"),
        transformers=version("transformers"),
        architectures=len(defaults),
        ran=len({result.architecture for result in finished if result.served.agrees}),
        attending=len(defaults) - sum(_reason(result.served.unread) == NO_ATTENTION for result in unread),
        rotating=len(rotating),
        rotation_compared=len(rotating) - len(left),
        rotation_left=f", all but {', '.join(left)}" * bool(left),
        verifying=sum(result.served.verified is not None for result in finished),
        verified=sum(bool(result.served.verified) for result in finished),
        read=len(defaults) - len(unread),
        unread=_by_reason({result.architecture: result.served.unread for result in unread}),
        outcomes="\n".join(f"| {status} | {counts[status]} | {text} |" for status, text in MEANINGS.items()),
        window=configs.WINDOW,
        chunk=configs.CHUNK,
        tolerance=results.TOLERANCE,
        rows="\n".join(_row(name, list(own)) for name, own in groupby(compared, lambda r: r.architecture)),
        not_run=_by_reason({_short_name(r): r.served.error for r in finished if r.status == "not run"}),
    )


def _row(architecture, own):
    matching = ", ".join(result.variant for result in own if result.status == "matches")
    others = "<br>".join(f"{r.variant}: {_describe(r)}" for r in own if r.status != "matches")
    return f"| {architecture} | {matching} | {others} |"


def _describe(result):
    served, alone, status = result.served, result.alone, result.status
    names = dict.fromkeys(served.refusals or served.names("mended", "disputed"))
    text = f"**{status}**" + (f" ({', '.join(f'`{name}`' for name in names)})" if names else "")
    if status == "unchecked":
        text += f", because {served.unchecked}"
    if served.gap is not None and not served.agrees:
        text += f". Gap {served.gap:.2g}"
    if alone:
        text += f". vLLM alone: {'fails' if alone.error else f'gap {alone.gap:.2g}'}"
    return text


def _short_name(result):
    return result.architecture if result.variant == "default" else result.name


def _by_reason(errors):
    names = {}
    for name, error in errors.items():
        names.setdefault(_reason(error), []).append(name)
    return "\n".join(f"| {reason} | {', '.join(alike)} |" for reason, alike in sorted(names.items()))


def _reason(error):
    known = (reason for pattern, reason in REASONS.items() if re.search(pattern, error))
    return next(known, f"`{error[:120].replace('`', '').replace('|', '/')}`")

"""Turns the data of `vllm-attn verify MODEL` into a table, and a verdict of a sentence or two."""

import re
from collections import Counter
from itertools import groupby
from typing import Any

from vllm_attn_plugin.blocks.record import CACHED_PREFIX, DECODE, LATER_CHUNK
from vllm_attn_plugin.cli.output import table
from vllm_attn_plugin.models.identity import layer_index

_PROBES = {"passed": "ok", "failed": "FAILED", "not_run": "not run"}
_RESULTS = {True: "ok", False: "WRONG", None: "not compared"}
_MOST_WRONG_ROWS = 6
_OUTSIDE = "so the fault lies outside attention"


def report_text(data: dict[str, Any]) -> str:
    # Ranks that agree on a layer count it once.
    routes = dict.fromkeys(
        (each["name"], each["attention"], _runs_on(each), _PROBES[each["probe"]]) for each in data["layers"]
    )
    kinds = [(str(count), *kind) for kind, count in Counter(route[1:] for route in routes).items()]
    parts = [
        f"{data['model']} in {data['dtype']}" + ", with nothing mended or replaced" * data["stock"],
        table([("layers", "attention", "runs on", "probe"), *kinds]),
    ]
    shown = {each["detail"] for each in data["layers"] if each["probe"] == "passed" and each["detail"]}
    parts += [f"In the probe, {detail}." for detail in sorted(shown)]
    if data["blocks"]:
        parts.append(table([("blocks", "rows", "error", "allowed", ""), *_block_rows(data["blocks"])]))
    if data["inputs"]:
        rows = [
            (
                f"{row['input']}: {row['quantity']}",
                str(row["tokens"]),
                _number(row["error"], ".2g"),
                f"{row['allowed']:.2g}",
                "ok" if row["ok"] else "FAILED",
            )
            for row in data["inputs"]
        ]
        parts.append(table([("against transformers", "tokens", "error", "allowed", ""), *rows]))
    for title, lines in (
        ("Wrong", data["problems"]),
        ("Not run", data["not_run"]),
        ("Left out", data["left_out"]),
    ):
        parts += ["\n  ".join([f"{title}:", *lines])] if lines else []
    return "\n\n".join([*parts, data["verdict"]])


def verdict(data: dict[str, Any]) -> str:
    blocks = data["blocks"]
    if wrong := [block for block in blocks if block["ok"] is False]:
        first, others = wrong[0], f", and {len(wrong) - 1} more are wrong" * (len(wrong) > 1)
        where = (
            f"from position {first['position']}, in {first['phases'][0]}"
            if first["text"]
            else f"from row {first['position']}"
        )
        return f"The first wrong block is {first['name']}, {where}{others}. {_lead(first, data)}."
    answers_differ = not all(row["ok"] for row in data["inputs"]) or any(
        "not finite" in each for each in data["problems"]
    )
    if answers_differ and blocks and all(block["ok"] for block in blocks):
        graphs = " They came from graphs and the blocks did not, so try --enforce-eager." * data["graphs"]
        return f"Every attention block is right and the answers are not, {_OUTSIDE}.{graphs}"
    if poisoned := next((block for block in blocks if block["detail"] == "its input is not finite"), None):
        return f"The input of {poisoned['name']} is not finite, and no block is wrong, {_OUTSIDE}."
    if answers_differ or data["problems"]:
        return "No block that was compared is wrong, but something else is: see above."
    if not data["weights"]:
        return "With dummy weights, no block or answer is compared with transformers."
    if data["not_run"]:
        return "Nothing that was compared is wrong, but not everything was compared."
    return "Every attention block is right" + (", and so are the answers." if data["inputs"] else ".")


def _lead(block: dict[str, Any], data: dict[str, Any]) -> str:
    """What the way in which a block is wrong leaves as its cause."""
    if not block["text"]:
        return "It is in a tower, so look at its kernel (--mm-encoder-attn-backend) and its positions"
    if any(each.startswith("The model asks for") for each in data["problems"]):
        cure = "serve it with the plugin's mends" if data["stock"] else "follow the cure above"
        return f"vLLM builds it otherwise than the model asks, so {cure}"
    own = [each for each in data["layers"] if layer_index(each["name"]) == layer_index(block["name"])]
    if failed := next((each for each in own if each["probe"] == "failed"), None):
        return f"The probe failed there too ({failed['detail']}), so look at the backend"
    passed = "The probe passed, and " if own and all(each["probe"] == "passed" for each in own) else ""
    phases, position = set(block["phases"]), block["position"]
    if block["error"] is None:
        lead = "its output is not finite, so look for an overflow, in this dtype or in a kernel"
    elif phases == {DECODE}:
        lead = "only decoded rows are wrong, so look at the decode path, its positions and its cache"
    elif CACHED_PREFIX in phases and phases <= {CACHED_PREFIX, DECODE}:
        lead = "only rows after a cached prefix are wrong, so look at the reuse of the cache"
    elif position == 0:
        lead = "even the first row is wrong, so look at the projections, their weights and the norms"
    elif block["phases"][0] == LATER_CHUNK and position in _chunk_starts(data, block["request"]):
        lead = "the error begins with a prefill chunk, so look at the cache and at that chunk's positions"
    elif position > 8:
        lead = f"the error begins at position {position}, so look at the rotation" + " and the window" * (
            not passed
        )
    else:
        lead = (
            "rows are wrong once they have several keys, so look at the rotation, the scale and the "
            "norms of queries and keys"
        )
    return f"{passed}{lead}" if passed else lead[0].upper() + lead[1:]


def _chunk_starts(data: dict[str, Any], topic: str) -> set[int]:
    return {
        start for request in data["requests"] if request["input"] == topic for start, _ in request["steps"]
    }


def _block_rows(blocks: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """The first wrong blocks, each by itself.

    The others share a row with their like, which shows the worst.
    """
    shown = [block for block in blocks if block["ok"] is False][:_MOST_WRONG_ROWS]

    def kind(block: dict[str, Any]) -> tuple[str, str, int]:
        return re.sub(r"\.\d+\b", ".*", block["name"]), _RESULTS[block["ok"]], block["rows"]

    rows = [(block["name"], [block]) for block in shown]
    for (pattern, *_), alike in groupby(
        sorted((each for each in blocks if each not in shown), key=kind), kind
    ):
        members = list(alike)
        rows.append((members[0]["name"] if len(members) == 1 else f"{len(members)} of {pattern}", members))
    worst = [
        (name, max(members, key=lambda each: (each["error"] or 0) / (each["allowed"] or 1)))
        for name, members in rows
    ]
    return [
        (
            name,
            str(each["rows"] or ""),
            *(_number(each[key], ".2%") if each["ok"] is not None else "" for key in ("error", "allowed")),
            _RESULTS[each["ok"]],
        )
        for name, each in worst
    ]


def _number(value: float | None, form: str) -> str:
    return "NaN" if value is None else format(value, form)


def _runs_on(layer: dict[str, Any]) -> str:
    notes = [f"fell back from {layer['fell_back_from']}"] if layer["fell_back_from"] else []
    notes += [f"mended: {', '.join(layer['mends'])}"] if layer["mends"] else []
    return layer["kernel"] + f" ({'; '.join(notes)})" * bool(notes)

"""What each layer really runs on, after self-check and fallback: as data, and as a short table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from vllm_attn_plugin.kernels.route import Cause, Route
from vllm_attn_plugin.kernels.shape import dtype_name
from vllm_attn_plugin.models.spec import Direction, LayerSpec
from vllm_attn_plugin.visibility.features import Feature

_DIRECTIONS = {Direction.CAUSAL: "causal", Direction.BIDIRECTIONAL: "bidirectional"}
_OPTIONS = (Feature.SOFTCAP, Feature.SINKS, Feature.ALIBI)
_CAUSES = {
    Cause.UNAVAILABLE: "is unavailable",
    Cause.UNSUPPORTED: "cannot run it",
    Cause.SELF_CHECK: "was wrong",
}


class Verdict(StrEnum):
    """The result of self-check and probe.

    A layer whose kernel failed has failed, even if its fallback passed.
    """

    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not_run"


class RouteRow(NamedTuple):
    """One layer in one worker. Layers that differ only in `layer` and `rank` share a row of the table."""

    layer: str
    kind: str  # its rule and its heads, in words
    kernel: str  # one of our kernels, or what `stock()` returns
    verdict: Verdict = Verdict.NOT_RUN
    reason: str = ""  # completes "because ..."
    asked: str | None = None  # the kernel that it fell back from
    cause: Cause | None = None
    mends: tuple[str, ...] = ()
    rank: int = 0

    @classmethod
    def of(cls, layer: str, kind: str, route: Route, checked: bool, reason: str = "") -> "RouteRow":
        """The row of a layer on one of our kernels. `checked` says whether the self-check made `route`."""
        verdict = Verdict.FAILED if route.failed else Verdict.PASSED if checked else Verdict.NOT_RUN
        asked = route.asked.name if route.cause else None
        return cls(layer, kind, route.kernel.name, verdict, reason, asked, route.cause)


def stock(backend: str) -> str:
    """How `RouteRow.kernel` names a backend of the engine's own."""
    return f"stock:{backend}"


def describe(spec: LayerSpec) -> str:
    mask = spec.mask
    words = [
        _DIRECTIONS.get(mask.direction, "causal or bidirectional"),
        spec.latent is not None and str(spec.latent),
        mask.window is not None and f"window {mask.window}",
        mask.keeps_prompt and "prompt kept",
        mask.spans and "spans",
        *(feature.value for feature in _OPTIONS if feature in spec.features),
        spec.kv_dtype != spec.dtype and f"{dtype_name(spec.kv_dtype)} cache",
        f"{spec.num_heads}/{spec.num_kv_heads} heads of {spec.head_size}",
    ]
    return ", ".join(word for word in words if word)


def format_table(routes: Sequence[RouteRow]) -> str:
    """One row for each kind of layer and its route, then each distinct reason."""
    rows = [("layers", "attention", "runs on", "self-check", "notes"), *_rows(routes)]
    if not any(row[-1] for row in rows[1:]):
        rows[0] = (*rows[0][:-1], "")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    # A reason explains the selection, so it is left out where a fallback has overruled that selection.
    reasons = dict.fromkeys((each.kernel, each.reason) for each in routes if each.reason and not each.cause)
    return "\n".join([*lines, *(f"{kernel}, because {reason}." for kernel, reason in reasons)])


def count_layers(routes: Iterable[RouteRow]) -> int:
    """The number of distinct layers. A layer that several ranks share counts once."""
    return len({route.layer for route in routes})


def _rows(routes: Sequence[RouteRow]) -> Iterator[tuple[str, ...]]:
    groups: dict[RouteRow, list[RouteRow]] = defaultdict(list)
    for route in routes:
        groups[route._replace(layer="", rank=0, reason="")].append(route)
    for row, members in groups.items():
        notes = [f"fallback: {row.asked} {_CAUSES[row.cause]}"] if row.cause else []
        notes += [f"mended: {', '.join(row.mends)}"] if row.mends else []
        names = {member.layer for member in members}
        if sum(route.layer in names for route in routes) > len(members):  # other ranks have another row
            notes.append(f"on rank {', '.join(map(str, sorted({member.rank for member in members})))}")
        yield str(len(names)), row.kind, row.kernel, row.verdict.replace("_", " "), "; ".join(notes)

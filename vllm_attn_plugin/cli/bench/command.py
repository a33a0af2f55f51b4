"""Picks the workloads, and reports their times."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from fnmatch import fnmatch

import torch

from vllm_attn_plugin.cli.bench import (
    attention,
    diffusion,
    engine,
    generation,
    latent,
    memory,
    metadata,
    pieces,
    plan,
)
from vllm_attn_plugin.cli.bench.contest import Workload
from vllm_attn_plugin.cli.bench.timing import PeerResult, Result, measure
from vllm_attn_plugin.cli.machine import chosen_device, device_name, usable_kernel
from vllm_attn_plugin.cli.output import Report, UsageError, progress, table
from vllm_attn_plugin.cli.packages import installed_versions
from vllm_attn_plugin.kernels import flash_pieces
from vllm_attn_plugin.kernels.route import default_kernel

WORKLOADS: list[Workload | engine.Cell] = [
    each
    for group in (attention, latent, pieces, diffusion, metadata, plan, generation, engine)
    for each in group.WORKLOADS
]


def run(arguments: Namespace) -> Report:
    if arguments.list:
        names = [workload.name for workload in WORKLOADS]
        return Report({"workloads": names}, "\n".join(names))
    device = chosen_device(arguments.device)
    kernel = default_kernel(device) if arguments.kernel is None else usable_kernel(arguments.kernel, device)
    if arguments.memory:
        if arguments.workloads:
            raise UsageError("--memory has batches of its own. Name no workload.")
        return memory.report(kernel, device)
    chosen = _named(arguments.workloads) if arguments.workloads else _defaults(device)
    workloads = [each for each in chosen if isinstance(each, Workload)]
    results = []
    for number, workload in enumerate(workloads, 1):
        progress(f"[{number}/{len(workloads)}] {workload.name}")
        results.append(measure(workload, kernel, device, arguments.peer_time_limit))
    if cells := [each for each in chosen if isinstance(each, engine.Cell)]:
        results += engine.measure_cells(cells, kernel, device)

    data = {"device": device_name(device), "kernel": kernel.name, "versions": installed_versions()}
    header = ("workload", "ours, ms", "plan, ms", "peer", "peer, ms", "peer / ours", "outputs")
    text = f"The {kernel.name} kernel on {data['device']}\n\n{table([header, *_rows(results)])}"
    agree = all(peer.agrees is not False for result in results for peer in result.peers)
    ran = any(result.skipped is None for result in results)
    return Report(data | {"results": list(map(asdict, results))}, text, ok=agree and ran)


def _named(patterns: list[str]) -> list[Workload | engine.Cell]:
    found = []
    for pattern in patterns:
        if not (matches := [each for each in WORKLOADS if fnmatch(each.name, pattern.strip().lower())]):
            raise UsageError(f"There is no workload {pattern!r}. `vllm-attn bench --list` names them.")
        found += matches
    return list(dict.fromkeys(found))


def _defaults(device: torch.device) -> list[Workload | engine.Cell]:
    places = ["any", "cpu" if device.type == "cpu" else "accelerator"]
    places += ["nvidia"] * (flash_pieces.KERNEL.unavailable(device) is None)
    return [workload for workload in WORKLOADS if workload.default_on in places]


def _rows(results: list[Result]) -> Iterator[tuple[str, ...]]:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.0f}" if value >= 1000 else f"{value:.3g}"

    for result in results:
        ours = (result.workload, number(result.ms), number(result.plan_ms))
        for peer in result.peers or [PeerResult("", skipped=result.skipped)]:
            verdict = {True: "agree", False: "DIFFER", None: ""}[peer.agrees]
            ratio = "" if peer.ratio is None else f"{peer.ratio:.2f}x"
            yield (
                *ours,
                peer.name,
                number(peer.ms),
                ratio,
                f"skipped: {peer.skipped}" if peer.skipped else verdict,
            )
            ours = ("", "", "")

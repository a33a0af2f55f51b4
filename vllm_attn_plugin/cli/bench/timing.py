"""Times a contest, and checks that its answers agree."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import Random
from statistics import median

import torch

from vllm_attn_plugin.cli.bench.contest import Workload
from vllm_attn_plugin.cli.output import one_line
from vllm_attn_plugin.kernels.base import Kernel

# Contenders take turns, in a changing order, so that a card's changing clock favours none.
ROUNDS, SLOW_ROUNDS, SLOW_SECONDS = 7, 3, 10
ROUND_MS = 25
# The most that two bfloat16 results may differ. Each may be off by half of this.
TOLERANCE = 0.04


@dataclass
class PeerResult:
    name: str
    ms: float | None = None
    ratio: float | None = None  # the peer's time over ours: above 1, we are faster
    agrees: bool | None = None  # None for a yardstick
    skipped: str | None = None


@dataclass
class Result:
    workload: str
    ms: float | None = None
    plan_ms: float | None = None
    peers: list[PeerResult] = field(default_factory=list)
    skipped: str | None = None


def measure(workload: Workload, kernel: Kernel, device: torch.device, peer_seconds: int) -> Result:
    try:
        contest = workload.build(kernel, device)
        answer = contest.ours()
    except (RuntimeError, ImportError, OSError) as error:  # such as a kernel that would fall back
        return Result(workload.name, skipped=one_line(error))
    result, calls = Result(workload.name), {"ours": contest.ours}
    for peer in contest.peers:
        result.peers.append(row := PeerResult(peer.name))
        try:
            with _time_limit(peer_seconds):
                theirs = (call := peer.prepare())()
        except Exception as error:  # a peer that is absent or broken must not end the run
            row.skipped = one_line(error)
            continue
        calls[peer.name] = call
        if peer.same_answer:
            row.agrees = bool(((theirs.reshape(answer.shape) - answer).abs() <= TOLERANCE).all())

    if workload.in_graph and device.type == "cuda":
        calls = {name: _captured(call) for name, call in calls.items()}
    timer = _host_ms if workload.host_time else _device_ms
    rounds: list[dict[str, float]] = []
    slow_from = time.monotonic() + SLOW_SECONDS
    while len(rounds) < (ROUNDS if time.monotonic() < slow_from else SLOW_ROUNDS):
        order = Random(len(rounds)).sample(list(calls), len(calls))
        rounds.append({name: timer(calls[name], device) for name in order})
    times = {name: median(each[name] for each in rounds) for name in calls}
    result.ms = times["ours"]
    for row in result.peers:
        if row.name in times:
            row.ms, row.ratio = times[row.name], times[row.name] / times["ours"]
    if contest.least_ms is not None:
        result.peers.append(
            PeerResult("the card's limit", contest.least_ms, contest.least_ms / times["ours"])
        )
    if contest.plan is not None:
        result.plan_ms = _host_ms(contest.plan, device)
    return result


def _captured(call: Callable[[], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def _device_ms(call: Callable[[], object], device: torch.device) -> float:
    if device.type in ("cuda", "xpu"):
        from triton.testing import do_bench

        return do_bench(call, warmup=ROUND_MS // 4, rep=ROUND_MS, return_mode="median")
    return _host_ms(lambda: (call(), torch.get_device_module(device).synchronize()), device)


def _host_ms(call: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while sum(times) < ROUND_MS:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return median(times)


@contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    def give_up(*signal_arguments: object) -> None:
        raise TimeoutError(f"no answer in {seconds} s")

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)

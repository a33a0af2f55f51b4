"""The benchmark's own logic, on toy sizes. No test here judges a time."""

import time

import pytest
import torch

from vllm_attn_plugin.cli.bench import attention, command, engine, timing
from vllm_attn_plugin.cli.bench.contest import Contest, Peer, Workload
from vllm_attn_plugin.cli.bench.engine_process import busy_ns
from vllm_attn_plugin.cli.bench.problem import Shape, prompt


@pytest.fixture
def bench(cli, monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "ROUND_MS", 1e-9)

    def run(workload, *flags):
        monkeypatch.setattr(command, "WORKLOADS", [workload])
        return cli("bench", workload.name.upper(), "--device", "cpu", *flags)

    return run


def test_a_workload_beside_its_peers(bench):
    toy = attention._attention("toy", Shape(prompt(400, 50, 512), 2, 1), "dense-mask SDPA", "causal SDPA")
    outcome = bench(toy, "--json")
    (result,) = outcome.data["results"]
    assert outcome.code == 0
    assert [peer["agrees"] for peer in result["peers"]] == [True, None]
    assert result["peers"][0]["ratio"] == result["peers"][0]["ms"] / result["ms"]


def test_a_wrong_answer_fails_the_run_and_a_slow_or_absent_peer_does_not(bench):
    def beside(*peers):
        workload = Workload("toy", lambda kernel, device: Contest(lambda: torch.zeros(1), list(peers)))
        return bench(workload, "--peer-time-limit", 1)

    code, out, _ = beside(
        Peer("slow", lambda: time.sleep(600)), Peer("absent", lambda: __import__("no_such_peer"))
    )
    assert code == 0
    assert "skipped: TimeoutError" in out
    assert "skipped: ModuleNotFoundError" in out
    code, out, _ = beside(Peer("wrong", lambda: lambda: torch.ones(1)))
    assert code == 1
    assert "DIFFER" in out


def test_workloads_are_listed_and_matched_by_pattern(cli):
    assert {"one-image", "serving-step", "short-16"} <= set(cli("bench", "--list").out.split())
    results = cli("bench", "--json", "metadata-*e").data["results"]
    assert [(result["workload"], result["skipped"]) for result in results] == [("metadata-decode", None)]


class ScriptedEngine:
    """Each run takes the next of `runs`: the seconds of its turns."""

    def __init__(self, name, runs, order):
        self.name, self.runs, self.order = name, iter(runs), order

    def begin(self, requests):
        self.turns = iter(next(self.runs))

    def advance(self, steps):
        if (seconds := next(self.turns, None)) is not None:
            self.order.append(self.name)
        return seconds


def test_engines_alternate_within_a_run_and_a_stall_in_each_run_does_not_count(monkeypatch):
    monkeypatch.setattr(engine, "SECONDS", 0)
    order = []
    ours = ScriptedEngine("o", [[9, 2, 3], [1, 9, 3], [1, 2, 9]], order)
    stock = ScriptedEngine("s", [[4, 5]] * 3, order)
    result = engine._measured(engine.WORKLOADS[0], ours, stock)
    assert (result.ms, result.peers[0].ms, result.peers[0].ratio) == (6000, 9000, 1.5)
    assert "".join(order) == "ososo" + "sosoo" + "ososo"


def test_device_time_counts_overlaps_once_and_short_gaps_but_no_wait_for_the_host():
    assert busy_ns([(50_000, 50_007), (0, 100), (20, 40), (90, 200), (1200, 1300)]) == 1307
    with pytest.raises(RuntimeError, match="no work"):
        busy_ns([])

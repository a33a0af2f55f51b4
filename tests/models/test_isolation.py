"""Running a function in a process of its own."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from vllm_attn_plugin.models.isolation import IsolatedError, UnfinishedError, run_isolated


@pytest.mark.parametrize(
    ("function", "problem", "kind"),
    [
        (lambda: time.sleep(60), "did not finish", UnfinishedError),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed", UnfinishedError),
        (lambda: bytearray(2**62), "out of memory", UnfinishedError),
        (lambda: 1 / 0, "raised ZeroDivisionError", IsolatedError),
        (lambda: sys.exit(1), "raised SystemExit", IsolatedError),
    ],
)
def test_code_that_hangs_dies_or_raises(function, problem, kind):
    with pytest.raises(IsolatedError, match=problem) as raised:
        run_isolated(function, 0.1 if "finish" in problem else 30)
    assert raised.type is kind


@pytest.fixture
def handle():
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_parent_that_ignores_its_children(handle):
    handle(signal.SIGCHLD, signal.SIG_IGN)
    assert run_isolated(lambda: os.system("exit 3"), 30) == 3 << 8


def test_the_parents_handlers_do_not_run_in_the_child(handle):
    handle(signal.SIGUSR1, lambda *arguments: 1 / 0)
    assert run_isolated(lambda: signal.raise_signal(signal.SIGUSR1) or "read", 30) == "read"


def test_from_another_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run_isolated, lambda: "read", 30).result() == "read"

"""Runs a model's own code in a child process, where it can neither hang this process nor change it."""

import os
import pickle
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import TypeVar

Result = TypeVar("Result")


class IsolatedError(Exception):
    """The isolated function gave no result."""


class UnfinishedError(IsolatedError):
    """The function ran out of time or memory, was killed, or lost the network. Another try may succeed."""


def run_isolated(function: Callable[[], Result], seconds: float) -> Result:
    """Call `function` in a forked process, and return its result or raise `IsolatedError`.

    A fork repeats no imports. It uses `os.fork`, since `multiprocessing` does not let a daemon have children.
    """
    reader, writer = Pipe(duplex=False)
    with reader:
        with writer:
            try:
                child = os.fork()
            except OSError as error:
                raise UnfinishedError(f"its process could not be started ({error})") from error
            if child == 0:
                try:
                    _detach_from_signals(seconds)
                    writer.send_bytes(pickle.dumps(_outcome(function)))
                finally:
                    os._exit(0)
        try:
            if not reader.poll(seconds):
                raise UnfinishedError(f"it did not finish in {seconds:g} s")
            outcome = reader.recv()
        except EOFError:
            raise UnfinishedError("its process was killed, or crashed") from None
        finally:
            _end(child)
    if isinstance(outcome, IsolatedError):
        raise outcome
    return outcome


def _detach_from_signals(seconds: float) -> None:
    """Drop the signal handlers that the child inherited from its parent, and give it a deadline."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(int(seconds) + 2)  # in case the parent is killed while it waits


def _end(child: int) -> None:
    # Where SIGCHLD is ignored or handled, the child may be gone already, and its id another process's.
    with suppress(ChildProcessError, ProcessLookupError):
        if os.waitpid(child, os.WNOHANG) == (0, 0):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _outcome(function: Callable[[], Result]) -> Result | IsolatedError:
    try:
        return function()
    except IsolatedError as error:
        return error
    except MemoryError:
        return UnfinishedError("it ran out of memory")
    except (Exception, SystemExit) as error:
        return IsolatedError(f"it raised {type(error).__name__}: {' '.join(str(error).split())[:200]}")

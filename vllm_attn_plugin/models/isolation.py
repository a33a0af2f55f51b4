"""Running a model's own code where it can neither hang this process nor change it."""

import os
import pickle
import signal
from collections.abc import Callable
from multiprocessing import Pipe
from typing import TypeVar

Result = TypeVar("Result")


class IsolatedError(Exception):
    """The function raised, crashed or ran out of time."""


def run_isolated(function: Callable[[], Result], seconds: float) -> Result:
    """In a fork, which needs no imports again. `multiprocessing` would refuse that to a daemon."""
    reader, writer = Pipe(duplex=False)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(seconds) + 2)  # in case the parent is killed while it waits
            writer.send_bytes(pickle.dumps(_outcome(function)))
        finally:
            os._exit(0)
    writer.close()
    try:
        if not reader.poll(seconds):
            raise IsolatedError(f"it did not finish in {seconds:g} s")
        outcome = reader.recv()
    except EOFError:
        raise IsolatedError("it ended its process") from None
    finally:
        reader.close()
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    if isinstance(outcome, IsolatedError):
        raise outcome
    return outcome


def _outcome(function: Callable[[], Result]) -> Result | IsolatedError:
    try:
        return function()
    except IsolatedError as error:
        return error
    except Exception as error:
        return IsolatedError(f"it raised {type(error).__name__}: {' '.join(str(error).split())[:200]}")

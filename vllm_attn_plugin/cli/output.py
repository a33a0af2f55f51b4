"""What the commands print. Results go to standard output, and everything else to standard error."""

import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

# The names of options whose values must reach no message or report.
SECRET = re.compile(r"(?i)(api|access|secret)[-_]?key|(^|[-_.])token$|secret|passw|credential|authorization")


class UsageError(Exception):
    """The user named something that does not exist, or that cannot be used here."""


class Report(NamedTuple):
    data: dict[str, Any]  # for `--json`
    text: str
    ok: bool | None = True  # None if the command could not tell


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def one_line(error: BaseException, limit: int = 300) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= limit else f"{text[:limit]}..."


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)

"""What a case's trials add up to. This imports neither torch nor vLLM."""

import json
from dataclasses import asdict, dataclass, field

# In log-probability, in logits, or between unit embeddings. float32 rounding gives about 1e-5.
TOLERANCE = 1e-3
FAILURES = ("differs", "false alarm", "unproven")
STATUSES = (
    "matches",
    "mended",
    "refused",
    "disputed",
    "unchecked",
    "not run",
    *FAILURES,
)


@dataclass
class Trial:
    gap: float | None = None
    single_key_gap: float | None = None
    findings: list = field(default_factory=list)  # of [name, outcome, text]
    unchecked: str | None = None
    rotation: str | None = None  # "compared" or "not compared". None if no dense layer is known to rotate
    verified: bool | None = None  # whether `verify` compared every block. None if it was not run
    unverified: str | None = None  # what it could not compare
    alarm: str | None = None  # what it found wrong
    refusals: list = field(default_factory=list)
    error: str | None = None
    unread: str | None = None  # why the reference cannot be read

    @property
    def agrees(self):
        return self.gap is not None and self.gap < TOLERANCE

    @property
    def outcome(self):
        return (
            self.error[:300] if self.error else f"gap {self.gap:.0e}, with one key {self.single_key_gap:.0e}"
        )

    def names(self, *outcomes):
        return [name for name, outcome, _ in self.findings if outcome in outcomes]


@dataclass
class Result:
    name: str
    served: Trial  # in strict mode
    alone: Trial | None = None  # with its mends and refusals skipped, if it has any

    @property
    def architecture(self):
        return self.name.partition(":")[0]

    @property
    def variant(self):
        return self.name.partition(":")[2]

    @property
    def status(self):
        served, alone = self.served, self.alone
        if alone and alone.agrees:
            return "false alarm"
        if served.refusals:
            return "refused"
        if served.error:
            return "unproven" if served.names("mended") else "not run"
        if "unread_window" in served.names("disputed"):  # transformers cannot run the rule that we follow
            return "disputed"
        if not served.agrees:
            return "differs"
        if served.alarm:
            return "false alarm"
        for outcome in ("mended", "disputed"):
            if served.names(outcome):
                return outcome
        return "unchecked" if served.unchecked else "matches"

    def __str__(self):
        served, alone = self.served, self.alone
        parts = [f"{self.name}: {self.status}", served.outcome, *served.names("mended", "disputed")]
        parts += [
            not served.error and served.unchecked,
            served.rotation == "not compared" and "positions not compared",
            served.alarm and f"verify: {served.alarm}",
            served.unverified and f"not verified: {served.unverified}",
            served.unread and f"unread: {served.unread}",
            alone and f"alone: {alone.outcome}",
        ]
        return "; ".join(filter(None, parts))


def load(path):
    """The latest result of each case."""
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {
        row["name"]: Result(row["name"], Trial(**row["served"]), row["alone"] and Trial(**row["alone"]))
        for row in rows
    }


def append(path, result):
    with path.open("a") as file:
        print(json.dumps(asdict(result)), file=file)

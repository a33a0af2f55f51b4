"""What the plugin does about one layer's backend."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Treatment:
    kernel: str | None  # None leaves the layer with the stock backend
    reason: str  # completes "because ..."
    stock_faults: tuple[str, ...] = ()  # what the stock backend alone gets wrong
    corrections: tuple[str, ...] = ()  # the patches that mend it in place
    lost: tuple[str, ...] = ()  # features of the stock backend that this costs

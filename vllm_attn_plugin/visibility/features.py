"""The vocabulary in which a call says what it needs and a kernel says what it lacks."""

from enum import Enum


class Feature(Enum):
    CAUSAL = "causal attention"
    BIDIRECTIONAL = "bidirectional attention"
    DEVICE_FLAGS = "per-sequence causal flags on the device"
    WINDOW = "a window"
    SPANS = "spans"
    WIDE_SPANS = "an unclamped span longer than the window"
    PREFIX = "a prefix beside the window"
    SOFTCAP = "soft cap"
    SINKS = "sinks"
    ALIBI = "ALiBi"
    FP8 = "an fp8 cache"
    VALUE_SIZE = "values of another head size than the keys"

    # Members are singletons, and sets of them are hashed on every step.
    __hash__ = object.__hash__


Features = frozenset[Feature]

"""A stand-in for the native operators of vllm-xpu-kernels, on CPU tensors.

With `tests/standins/xpu` on `PYTHONPATH`, `import vllm_xpu_kernels` gives the real wheel's Python
wrapper, from `.vendor/`, over these operators. They follow Intel's contract and share no code with
the plugin. They refuse what the native ones refuse, and keep their traps: soft cap and ALiBi are
ignored, rows that see no key are NaN, some strides are assumed or rounded, and split sums are kept in
half precision. A kernel that Intel did not compile raises "not compiled", which starts the wrapper's
Python loop.

`XPU_STANDIN_RELEASE` picks one of the older wheels in `compiled.py`. `attention.GENERATION` picks the card.

`CALLS` lists the latest native calls, oldest first. Clear it, run something, and read it.

Each behaviour is one function, looked up on every call, so a test can break it alone::

    from xpu_standin import attention, cache

    # A window one key too wide.
    right_one = attention.in_window
    monkeypatch.setattr(attention, "in_window", lambda p, k, left, right: right_one(p, k, left + 1, right))
    # Top-left alignment.
    monkeypatch.setattr(attention, "first_position", lambda query_len, key_len: 0)
    # Dropped sinks.
    monkeypatch.setattr(attention, "sink_logits", lambda sinks: None)
    # A cache write that lands in the wrong slot.
    monkeypatch.setattr(cache, "place", lambda slots, size: (slots // size, (slots + 1) % size))
"""

import os
from collections import deque
from typing import NamedTuple

NEWEST = "0.1.16.2"
RELEASE = os.environ.get("XPU_STANDIN_RELEASE", NEWEST)


class Call(NamedTuple):
    operator: str  # varlen_fwd or reshape_and_cache_flash
    kernels: tuple[str, ...] = ()  # of varlen_fwd: prefill, decode, both, or "not compiled"
    rows: int = 0
    sequences: int = 0
    paged: bool = True
    key_address: int = 0  # shows whether the keys were copied
    splits: int = 1  # of a decode's keys. More than one adds a launch, which reduces them


CALLS: deque[Call] = deque(maxlen=10_000)


def require(condition, message):
    if not condition:
        raise RuntimeError(message)

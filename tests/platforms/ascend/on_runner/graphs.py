"""Running an engine in full graphs on the stand-in, and proving that they were replayed."""

from contextlib import contextmanager

import torch_npu


def full_graphs(*sizes, mode="FULL_DECODE_ONLY"):
    """Options for `engine`. Batches are padded to one of `sizes`, which count tokens."""
    compilation = {"mode": 0, "cudagraph_mode": mode, "cudagraph_capture_sizes": list(sizes)}
    return {"enforce_eager": False, "compilation_config": compilation}


@contextmanager
def replaying(at_least=1):
    """The block must replay graphs. Yields the stand-in's counts of "replays" and "updates"."""
    counts = torch_npu.graphs.counts
    counts.clear()
    yield counts
    assert counts["replays"] >= at_least, f"only {counts['replays']} graphs were replayed"

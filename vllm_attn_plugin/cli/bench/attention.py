"""Workloads of one attention call, and the peers that each is measured against."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from vllm_attn_plugin.cli.bench import peers
from vllm_attn_plugin.cli.bench.contest import Contest, Peer, TimedCall, Workload
from vllm_attn_plugin.cli.bench.problem import MANY_IMAGES, ONE_IMAGE, Problem, Shape, prompt, spread
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.visibility.rule import Visibility

_DECODE = Shape((Visibility(1, 4096),) * 64)


def _parts_apart(problem: Problem) -> TimedCall:
    chunk, *decodes = problem.shape.batch
    first, second = (
        problem.like(replace(problem.shape, batch=part)).ours() for part in ((chunk,), tuple(decodes))
    )
    return lambda: (first(), second())[0]


_PEERS: dict[str, tuple[Callable[[Problem], TimedCall], bool]] = {
    "FlexAttention": (peers.flex, True),
    "vLLM Triton": (peers.vllm_triton, True),
    "dense-mask SDPA": (peers.dense_mask_sdpa, True),
    "causal SDPA": (peers.plain_sdpa, False),
    "uncapped SDPA": (peers.plain_sdpa, False),
    "SDPA": (peers.plain_sdpa, True),
    "device copy": (peers.device_copy, False),
    "our causal": (lambda problem: problem.like(problem.shape.with_rules(spans=())).ours(), False),
    "parts apart": (_parts_apart, False),
}


def _attention(name: str, shape: Shape, *peer_names: str, **options: Any) -> Workload:
    def build(kernel: Kernel, device: torch.device) -> Contest:
        problem = Problem(shape, kernel, device)
        against = [Peer(peer, partial(_PEERS[peer][0], problem), _PEERS[peer][1]) for peer in peer_names]
        return Contest(problem.ours(), against, problem.plan)

    return Workload(name, build, **options)


def _workloads() -> Iterator[Workload]:
    masked = ("FlexAttention", "vLLM Triton", "dense-mask SDPA")
    yield _attention("one-image", ONE_IMAGE, *masked)
    yield _attention("many-images", MANY_IMAGES, *masked, "our causal")
    yield _attention("window-images", Shape(prompt(16384, window=1024, image_every=1024)), *masked)
    yield _attention("window-128", Shape(prompt(4000, window=128)), *masked)
    yield _attention("causal", Shape(prompt(8192)), *masked, "causal SDPA")
    mixed = prompt(1024) * 8 + (Visibility(256, 4096, causal=False),) * 8
    yield _attention("mixed-causal", Shape(mixed), "vLLM Triton")
    texts = tuple(Visibility(length, length, causal=False) for length in spread(64, 32, 512))
    yield _attention("encoder", Shape(texts, heads=12, kv_heads=12, head_size=64), "vLLM Triton")
    yield _attention("decode", _DECODE, "vLLM Triton", "device copy")
    yield _attention("decode-long", Shape((Visibility(1, 65536),) * 2), "vLLM Triton", "device copy")
    step = prompt(2048) + tuple(Visibility(1, keys) for keys in spread(128, 100, 16000))
    yield _attention("serving-step", Shape(step), "vLLM Triton", "parts apart")
    for length in (16, 32, 64, 128, 256, 512):
        yield _attention(f"short-{length}", Shape(prompt(length)), "vLLM Triton")
    for phase, shape in (("prefill", Shape(prompt(4096))), ("decode", _DECODE)):
        yield _attention(f"block-16-{phase}", replace(shape, block_size=16), "vLLM Triton")
        for head_size in (64, 256):
            yield _attention(f"head-{head_size}-{phase}", replace(shape, head_size=head_size), "vLLM Triton")
    spans, window = (Shape(rule, 8, 8) for rule in (prompt(4096, image_every=512), prompt(4096, window=128)))
    yield _attention("cpu-spans", spans, "dense-mask SDPA", "causal SDPA", default_on="cpu")
    yield _attention("cpu-window", window, "dense-mask SDPA", default_on="cpu")


def _beside_sdpa() -> Iterator[Workload]:
    """Plain attention against SDPA, with other shapes, dtypes and score sizes than the `causal` workload."""
    causal, fp8 = Shape(prompt(8192)), torch.float8_e4m3fn
    shapes = {
        "scores-times-8": replace(causal, query_gain=8),
        "scores-times-30": replace(causal, query_gain=30),
        "dominant-first-key": replace(causal, dominant_key=0),
        "dominant-later-key": replace(causal, dominant_key=1000),
        "float16": replace(causal, dtype=torch.float16),
        "fp8-prefill": replace(causal, cache_dtype=fp8),
        "heads-of-192": replace(causal, heads=16, head_size=192),
        "heads-of-256": replace(causal, heads=16, head_size=256),
        "bidirectional": Shape((Visibility(16384, 16384, causal=False),), 24, 24),
    }
    for name, shape in shapes.items():
        yield _attention(name, shape, "SDPA")
    tower = (Visibility(4096, 4096, causal=False),) * 4
    for size in range(8, 257, 8):
        yield _attention(f"tower-{size}", Shape(tower, 16, 16, size), "SDPA", default_on="none")
    yield _attention("soft-cap", replace(causal, softcap=50.0), "uncapped SDPA")
    yield _attention("fp8-decode", replace(_DECODE, cache_dtype=fp8), "device copy")
    brief = {
        "short-encoder": Shape((Visibility(512, 512, causal=False),) * 32, 12, 12, 64),
        "short-decode": Shape((Visibility(1, 1024),) * 8),
        "decode-64-on-1": Shape((Visibility(1, 8192),) * 64, 64, 1, 256),
    }
    for name, shape in brief.items():
        yield _attention(name, shape, "SDPA", in_graph=True)


WORKLOADS = (*_workloads(), *_beside_sdpa())

"""The workloads, and the peers that each is measured against."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from vllm_attn_plugin.cli.bench import peers
from vllm_attn_plugin.cli.bench.problem import Call, Problem, Shape
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.visibility.rule import Visibility


class Peer(NamedTuple):
    name: str
    prepare: Callable[[], Call]
    same_answer: bool = True  # a yardstick, such as a copy, computes something else


class Contest(NamedTuple):
    ours: Callable[[], torch.Tensor | None]
    peers: list[Peer]
    plan: Callable[[], object] | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[Kernel, torch.device], Contest]
    on_cpu: bool = False  # sized for a CPU, and run by default only there
    host_time: bool = False  # the host's time is the measure, not the device's


def _parts_apart(problem: Problem) -> Call:
    chunk, *decodes = problem.shape.batch
    first, second = (problem.like(replace(problem.shape, batch=part)).ours() for part in ((chunk,), tuple(decodes)))
    return lambda: (first(), second())[0]


_PEERS: dict[str, tuple[Callable[[Problem], Call], bool]] = {
    "FlexAttention": (peers.flex, True),
    "vLLM Triton": (peers.vllm_triton, True),
    "dense-mask SDPA": (peers.dense_mask_sdpa, True),
    "causal SDPA": (peers.causal_sdpa, False),
    "device copy": (peers.device_copy, False),
    "our causal": (lambda problem: problem.like(problem.shape.with_rules(spans=())).ours(), False),
    "parts apart": (_parts_apart, False),
}


def _attention(name: str, shape: Shape, *peer_names: str, on_cpu: bool = False) -> Workload:
    def build(kernel: Kernel, device: torch.device) -> Contest:
        problem = Problem(shape, kernel, device)
        against = [Peer(peer, partial(_PEERS[peer][0], problem), _PEERS[peer][1]) for peer in peer_names]
        return Contest(problem.ours(), against, problem.plan)

    return Workload(name, build, on_cpu)


def prompt(length: int, window: int | None = None, image_every: int | None = None) -> tuple[Visibility]:
    spans = [(start, start + 256) for start in range(128, length, image_every)] if image_every else []
    return (Visibility(length, length, window=window, spans=spans),)


def _spread(count: int, least: int, most: int) -> list[int]:
    return np.random.default_rng(0).integers(least, most + 1, count).tolist()


ONE_IMAGE = Shape((Visibility(4231, 4231, spans=[(135, 4231)]),), kv_heads=32)
MANY_IMAGES = Shape(prompt(8192, image_every=512))
_DECODE = Shape((Visibility(1, 4096),) * 64)


def attention_workloads() -> Iterator[Workload]:
    masked = ("FlexAttention", "vLLM Triton", "dense-mask SDPA")
    yield _attention("one-image", ONE_IMAGE, *masked)
    yield _attention("many-images", MANY_IMAGES, *masked, "our causal")
    yield _attention("window-images", Shape(prompt(16384, window=1024, image_every=1024)), *masked)
    yield _attention("window-128", Shape(prompt(4000, window=128)), *masked)
    yield _attention("causal", Shape(prompt(8192)), *masked, "causal SDPA")
    mixed = prompt(1024) * 8 + (Visibility(256, 4096, causal=False),) * 8
    yield _attention("mixed-causal", Shape(mixed), "vLLM Triton")
    texts = tuple(Visibility(length, length, causal=False) for length in _spread(64, 32, 512))
    yield _attention("encoder", Shape(texts, heads=12, kv_heads=12, head_size=64), "vLLM Triton")
    yield _attention("decode", _DECODE, "vLLM Triton", "device copy")
    yield _attention("decode-long", Shape((Visibility(1, 65536),) * 2), "vLLM Triton", "device copy")
    step = prompt(2048) + tuple(Visibility(1, keys) for keys in _spread(128, 100, 16000))
    yield _attention("serving-step", Shape(step), "vLLM Triton", "parts apart")
    for length in (16, 32, 64, 128, 256, 512):
        yield _attention(f"short-{length}", Shape(prompt(length)), "vLLM Triton")
    for phase, shape in (("prefill", Shape(prompt(4096))), ("decode", _DECODE)):
        yield _attention(f"block-16-{phase}", replace(shape, block_size=16), "vLLM Triton")
        for head_size in (64, 256):
            yield _attention(f"head-{head_size}-{phase}", replace(shape, head_size=head_size), "vLLM Triton")
    spans, window = (Shape(rule, 8, 8) for rule in (prompt(4096, image_every=512), prompt(4096, window=128)))
    yield _attention("cpu-spans", spans, "dense-mask SDPA", "causal SDPA", on_cpu=True)
    yield _attention("cpu-window", window, "dense-mask SDPA", on_cpu=True)

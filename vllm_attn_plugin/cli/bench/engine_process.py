"""A vLLM engine with dummy weights. Each has a process of its own, since a process serves one backend."""

import os
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from math import prod
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType, profiler

from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.machine import load_vllm

STOCK = "TRITON_ATTN"
LONGEST = 32768
# Enough for the largest workload, so that no request waits or is preempted.
CACHED_TOKENS = 150_000
# A shorter gap between kernels counts as device time, like the gaps between the nodes of a graph.
HOST_WAIT_NS = 5000


class BenchModel(NamedTuple):
    model_type: str
    config: dict[str, Any]

    @property
    def cache_bytes(self) -> int:
        keys = prod(self.config[name] for name in ("num_hidden_layers", "num_key_value_heads", "head_dim"))
        return CACHED_TOKENS * 2 * keys * torch.bfloat16.itemsize


# Each request's prompt length, and how many tokens it asks for.
Requests = tuple[tuple[int, int], ...]


class EngineProcess:
    """An engine that starts in the background. `backend` is our kernel, or `STOCK` with the plugin off."""

    def __init__(self, model: BenchModel, backend: str) -> None:
        self._pool = ProcessPoolExecutor(1, get_context("spawn"))
        self.started = self._pool.submit(_start, model, backend)

    def begin(self, requests: Requests) -> None:
        self.started.result()
        self._pool.submit(_begin, requests).result()

    def advance(self, steps: int) -> float | None:
        """The seconds that this many more steps take, or None once every request is answered."""
        return self._pool.submit(_advance, steps).result()

    def device_seconds(self, requests: Requests) -> float:
        """How long the device works on the requests, without its waits for the host."""
        self.begin(requests)
        return self._pool.submit(_traced_rest).result()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)  # shutdowns take seconds, so let them overlap


_llm: Any = None  # in the engine's process


def _start(model: BenchModel, backend: str) -> None:
    global _llm
    os.environ[settings.BACKEND_VARIABLE] = settings.OFF if backend == STOCK else backend
    os.environ[settings.STRICT_VARIABLE] = "1"  # a fallback must not be timed under the kernel's name
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # vLLM warns at length of having no tokenizer
    with TemporaryDirectory() as folder:
        os.environ["VLLM_CACHE_ROOT"] = folder  # a dummy model's compilation is of no later use
        vllm = load_vllm()
        from transformers import AutoConfig

        config = AutoConfig.for_model(model.model_type, max_position_embeddings=LONGEST, **model.config)
        config.save_pretrained(folder)
        _llm = vllm.LLM(
            folder,
            attention_backend=STOCK if backend == STOCK else None,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            max_model_len=LONGEST,
            max_num_seqs=128,
            max_num_batched_tokens=8192,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=model.cache_bytes,
            gpu_memory_utilization=0.05,  # with the cache's size given, this is only what must be free
        )
        # The stock backend compiles programs as it first meets these shapes.
        for requests in (((128, 4),), ((100, 4),) * 128, ((9000, 4), (17, 8))):
            _begin(requests)
            _llm.wait_for_completion(use_tqdm=False)
    # Engines share one core, so that whatever slows it slows them alike.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def _begin(requests: Requests) -> None:
    random, vllm = torch.Generator().manual_seed(0), load_vllm()
    prompts = [torch.randint(10, 30_000, (length,), generator=random).tolist() for length, _ in requests]
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    sampling = [vllm.SamplingParams(max_tokens=count, **greedy) for _, count in requests]
    _llm.enqueue([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def _advance(steps: int) -> float | None:
    engine = _llm.llm_engine
    if not engine.has_unfinished_requests():
        return None
    start = time.perf_counter()
    while steps and engine.has_unfinished_requests():
        engine.step()
        steps -= 1
    torch.accelerator.synchronize()  # what is still queued must not run in the other engine's turn
    return time.perf_counter() - start


def _traced_rest() -> float:
    device = _llm.llm_engine.vllm_config.device_config.device_type
    with profiler.profile(use_device=device, use_cpu=False, use_kineto=True) as trace:
        _llm.wait_for_completion(use_tqdm=False)
    events = (each for each in trace.kineto_results.events() if each.device_type() != DeviceType.CPU)
    return busy_ns((each.start_ns(), each.end_ns()) for each in events) / 1e9


def busy_ns(kernels: Iterable[tuple[int, int]]) -> int:
    """How long the device was busy, given each kernel's start and end. Kernels may overlap."""
    ordered = sorted(kernels)
    if not ordered:
        raise RuntimeError("the profiler saw no work on the device")
    busy, reached = 0, ordered[0][0]
    for start, end in ordered:
        busy += max(end - (start if start - reached >= HOST_WAIT_NS else reached), 0)
        reached = max(reached, end)
    return busy

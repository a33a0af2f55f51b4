"""Times the whole engine on a GPU, compiled and with graphs: on our kernel, and on vLLM's Triton backend."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing
from random import Random
from statistics import median
from typing import NamedTuple

import torch

from vllm_attn_plugin.cli.bench.engine_process import STOCK, BenchModel, EngineProcess, Requests
from vllm_attn_plugin.cli.bench.timing import PeerResult, Result
from vllm_attn_plugin.cli.output import one_line, progress
from vllm_attn_plugin.kernels.base import Kernel

# A cell runs at least FEWEST_RUNS times, and then again until SECONDS have passed or it reaches MOST_RUNS.
FEWEST_RUNS, MOST_RUNS, SECONDS = 3, 15, 3
# A host's speed can wander within a second, so the engines alternate more often than that.
STEPS_PER_TURN = 16


def _model(
    model_type: str, architecture: str, sizes: tuple[int, ...], window: int | None = None
) -> BenchModel:
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    names += ["num_attention_heads", "num_key_value_heads", "head_dim"]
    fields = {"architectures": [architecture], "sliding_window": window, "tie_word_embeddings": True}
    return BenchModel(model_type, dict(zip(names, sizes, strict=True)) | fields)


# Each has about a billion parameters. The first has Llama 3.2 1B's shape, and the last Gemma 3 1B's.
MODELS = {
    "head64": _model("mistral", "MistralForCausalLM", (128256, 2048, 8192, 16, 32, 8, 64)),
    "head128": _model("mistral", "MistralForCausalLM", (32768, 2048, 6144, 20, 16, 4, 128)),
    "gemma": _model("gemma3_text", "Gemma3ForCausalLM", (262144, 1152, 6912, 26, 4, 1, 256), window=512),
}
_random = Random(0)
LOADS: dict[str, Requests] = {
    "1x128": ((128, 128),),
    "16x128": ((128, 128),) * 16,
    "128x128": ((128, 256),) * 128,
    "mixed": tuple((_random.randrange(8, 2000), _random.randrange(8, 200)) for _ in range(200)),
    "1x16000": ((16_000, 128),),
    "32x4000": ((4000, 256),) * 32,
    "first-token": ((30_000, 1),),
}


class Cell(NamedTuple):
    model: str
    load: str
    device_only: bool  # the device's time alone, which a slow host cannot hide
    default_on: str = "none"

    @property
    def name(self) -> str:
        return f"engine-{'device-' * self.device_only}{self.model}-{self.load}"


WORKLOADS = tuple(Cell(model, load, only) for only in (False, True) for model in MODELS for load in LOADS)


def measure_cells(cells: Sequence[Cell], kernel: Kernel, device: torch.device) -> Iterator[Result]:
    """Time each cell on both backends. The engines start together, which takes minutes, then run in turn."""
    if device.type == "cpu" or device.index:
        reason = "it runs on the first visible accelerator alone"
        yield from (Result(cell.name, skipped=reason) for cell in cells)
        return
    with ExitStack() as stack:
        engines = {
            (model, backend): stack.enter_context(closing(EngineProcess(MODELS[model], backend)))
            for model in dict.fromkeys(cell.model for cell in cells)
            for backend in (kernel.name, STOCK)
        }
        progress(f"Starting {len(engines)} engines...")
        wait(engine.started for engine in engines.values())
        # Profiled cells go last, because a process that has been profiled launches more slowly ever after.
        for number, cell in enumerate(sorted(cells, key=lambda cell: cell.device_only), 1):
            result = _measured(cell, engines[cell.model, kernel.name], engines[cell.model, STOCK])
            ratios = "".join(f": {result.ms:.1f} ms, {peer.ratio:.3f}x" for peer in result.peers)
            progress(f"[{number}/{len(cells)}] {cell.name}{ratios}")
            yield result


def _measured(cell: Cell, ours: EngineProcess, stock: EngineProcess) -> Result:
    try:
        ms, stock_ms = (1000 * each for each in _seconds(cell, (ours, stock)))
    except Exception as error:  # one model's engine that cannot start must not end the run
        return Result(cell.name, skipped=one_line(error))
    return Result(cell.name, ms, peers=[PeerResult(STOCK, stock_ms, stock_ms / ms)])


def _seconds(cell: Cell, engines: Sequence[EngineProcess]) -> list[float]:
    requests = LOADS[cell.load]
    if cell.device_only:
        return [engine.device_seconds(requests) for engine in engines]
    runs: list[dict[EngineProcess, list[float]]] = []
    deadline = time.monotonic() + SECONDS
    while len(runs) < (MOST_RUNS if time.monotonic() < deadline else FEWEST_RUNS):
        runs.append(_run(requests, engines[::-1] if len(runs) % 2 else engines))
    # Every run takes the same steps, so each turn has a median.
    return [sum(map(median, zip(*(run[engine] for run in runs), strict=True))) for engine in engines]


def _run(requests: Requests, engines: Sequence[EngineProcess]) -> dict[EngineProcess, list[float]]:
    """The seconds of each engine's turns."""
    turns: dict[EngineProcess, list[float]] = {engine: [] for engine in engines}
    for engine in engines:
        engine.begin(requests)
    busy = deque(engines)
    while busy:
        engine = busy.popleft()
        if (seconds := engine.advance(STEPS_PER_TURN)) is not None:
            turns[engine].append(seconds)
            busy.append(engine)
    return turns

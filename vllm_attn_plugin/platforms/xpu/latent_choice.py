"""Chooses between vLLM's Triton kernels for latent attention and ours, on the card itself.

Ours takes the place of vLLM's function, so each layer keeps its backend, its metadata and its prompts' path.
"""

import inspect
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.latent_shape import LatentShape
from vllm_attn_plugin.engine.layers import Selection
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.refusals import refusal, refuse
from vllm_attn_plugin.engine.report.routes import backend_of
from vllm_attn_plugin.engine.selection.selector import select_model
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.kernels.latent import in_torch
from vllm_attn_plugin.kernels.liveness import require_live
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.patching.registry import install, patches_in
from vllm_attn_plugin.platforms.xpu import latent_stock, stock
from vllm_attn_plugin.platforms.xpu.latent_stock import LISTS, MLA, V4_DECODES, V4_PROMPTS, Seam

SKIP_NAME = "xpu_latent_kernel"
CLEARLY_FASTER = 1.15
_SECONDS = 0.1  # the most for one kernel on one step, beyond its first calls
_TOLERANCE = 0.04


def choose_kernels(config: VllmConfig, device: torch.device) -> None:
    """Put our kernel behind the model's latent layers, if stock's is wrong or clearly slower."""
    state, layers = state_of(config), config.compilation_config.static_forward_context
    names = [name for name, built in state.layers.items() if built.spec.latent and not built.selection.kernel]
    asked = select_model(config)
    is_declined = settings.skips(SKIP_NAME) or asked.kernel == "torch" or state.policy.unavailable("triton")
    if not names or is_declined or config.parallel_config.decode_context_parallel_size > 1:
        return
    # The layer with the most keys stands for the rest. A drafter's share their functions.
    first = max(names, key=lambda name: bool(getattr(state.layers[name].spec.latent, "top_k", None)))
    steps = list(_steps(config, layers[first], state.layers[first].spec))
    overflows = steps and steps[0][0] is LISTS and any(_spans_4_gib(layers[name].kv_cache) for name in names)
    if not steps or (stock.is_batch_invariant() and not overflows):  # our splits depend on the batch
        return
    with torch.random.fork_rng(
        [device] * (device.type != "cpu"), device_type=device.type.replace("cpu", "cuda")
    ):
        fault = next(filter(None, (_fault(seam, shape, device) for seam, shape in steps)), None)
        if fault:
            refuse([_wraps(fault)] if overflows else [])
            logger.warning("vllm-attn-plugin: latent layers stay on vLLM's kernel, because ours %s.", fault)
            return
        if overflows:
            reason = "the offsets of vLLM's sparse kernel wrap in a cache that spans over 4 GiB"
        elif asked.kernel == "triton":
            reason = asked.reason
        elif not (reason := _timed(steps, device)):
            return
    install(*patches_in(f"{__package__}.patches.chosen"))
    for name in names:
        state.layers[name] = replace(state.layers[name], selection=Selection("triton", reason))


def _steps(config: VllmConfig, layer: Any, spec: LayerSpec) -> Iterator[tuple[Seam, LatentShape]]:
    """A typical step through each function that the layer calls. None where Intel's fused kernel serves."""
    backend, rows = backend_of(layer), min(config.scheduler_config.max_num_seqs, 8)
    keys = (spec.latent and spec.latent.top_k) or 512
    shape = partial(
        LatentShape, keys=keys, heads=spec.num_heads, context=max(4 * keys, 4096), dtype=spec.dtype
    )
    if backend == "TRITON_MLA" and layer.head_size == 576 and not spec.mask.window:
        yield MLA, shape("mla", rows, keys=min(-(-config.model_config.max_model_len // 64) * 64, 4096))
    elif backend == "XPU_MLA_SPARSE":
        yield LISTS, shape("sparse", rows)
        yield LISTS, shape("sparse", 4 * rows, sequence_rows=4 * rows)
    elif backend == "XPU_V4_MLA_SPARSE" and "attn_sink" in inspect.signature(V4_PROMPTS.theirs).parameters:
        yield V4_DECODES, shape("v4", rows, packed=True)
        yield V4_PROMPTS, shape("v4", 4 * rows, sequence_rows=4 * rows)


def _spans_4_gib(cache: torch.Tensor) -> bool:
    return len(cache) * cache.stride(0) >= 2**31  # elements, of two bytes each


def _fault(seam: Seam, shape: LatentShape, device: torch.device) -> str | None:
    """The self-check of our kernel, behind the function's own signature."""
    call = shape.call(device)
    try:
        gap = float((seam.calling(call, partial(seam.ours, None))() - in_torch.attend(call)).abs().max())
    except Exception as error:  # a compiler may raise anything
        require_live(device, error)
        return f"raised {type(error).__name__}: {error}"
    return None if gap < _TOLERANCE else f"failed its self-check by {gap:.2g}"


def _wraps(fault: str) -> Exception:
    problem = RuntimeError(
        f"The offsets of vLLM's sparse kernel wrap in a cache that spans over 4 GiB, and our kernel {fault}. "
        "Lower --kv-cache-memory-bytes, and report it."
    )
    return refusal("xpu_stock_backend", problem)


def _timed(steps: list[tuple[Seam, LatentShape]], device: torch.device) -> str:
    """Why to use our kernel, or nothing. It must be clearly faster on every step."""
    words, ratios = [], []
    for seam, shape in steps:
        call = shape.call(device)
        ours, theirs = (
            _ms(seam.calling(call, each), device) for each in (partial(seam.ours, None), seam.theirs)
        )
        words.append(f"{ours:.3g} ms against vLLM's {theirs:.3g} for {shape.rows} rows")
        ratios.append(theirs / ours)
    reason, wins = (
        f"on this card our latent kernel takes {', and '.join(words)}",
        min(ratios) >= CLEARLY_FASTER,
    )
    logger.info("vllm-attn-plugin: %s, so %s serves.", reason, "ours" if wins else "vLLM's")
    return reason * wins


def _ms(call: latent_stock.TimedCall, device: torch.device) -> float:
    """The least time of a call, the host's share included."""
    wait, times = torch.get_device_module(device).synchronize, list[float]()
    call(), wait()
    while len(times) < 10 and sum(times) < _SECONDS:
        start = time.perf_counter()
        call(), call(), wait()
        times.append(time.perf_counter() - start)
    return 500 * min(times)

"""Causal and bidirectional sequences in one launch, for a release that has `dynamic_causal`.

No release that we could test has it. So it is used only if it agrees, on the card, with two launches.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from vllm_attn_plugin.kernels.liveness import require_live
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.route import warn_once
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.kernels.transfer import is_capturing
from vllm_attn_plugin.kernels.xpu import operators
from vllm_attn_plugin.kernels.xpu.direct import DirectCalls
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.device_batch import DeviceBatch
from vllm_attn_plugin.visibility.rule import Visibility

# Each is (rows, keys, causal): under either flag a prompt, a chunk that crosses a page, and a decode.
_SEQUENCES = [(rows, keys, flag) for rows, keys in ((20, 20), (36, 140), (1, 131)) for flag in (True, False)]
_WINDOW, _TOLERANCE = 7, 0.05


def can_launch_once(layer: LayerShape, windowed: bool) -> bool:
    # `_passes` waits for the device, which a capture forbids. An engine's self-check has cached it by then.
    if not operators.takes("dynamic_causal"):
        return False
    try:
        return _passes(operators.varlen_function(), layer, windowed)
    except _Capturing:
        return False


class _Capturing(Exception):
    """Raised during a capture, since `cache` would remember a returned value but not an exception."""


@cache
def _passes(function: Callable[..., Any], layer: LayerShape, windowed: bool) -> bool:
    if is_capturing(layer.device):
        raise _Capturing
    try:
        fault = None if _agrees(layer, windowed) else "its result differs from that of two launches"
    except Exception as error:  # a vendor's operator may raise anything
        require_live(layer.device, error)
        fault = f"it raised {type(error).__name__}: {error}"
    if fault:
        warn_once(f"Intel's dynamic_causal failed its check on {layer}: {fault}. Using two launches instead.")
    return fault is None


def _agrees(layer: LayerShape, windowed: bool) -> bool:
    assert layer.block_size is not None
    window = _WINDOW if windowed else None
    rules = [Visibility(rows, keys, causal=flag, window=window) for rows, keys, flag in _SEQUENCES]
    batch = DeviceBatch.of(HostBatch.of(rules), layer.device)
    random = np.random.default_rng(0)

    def normal(*size: int) -> torch.Tensor:
        return torch.from_numpy(random.standard_normal(size, np.float32)).to(layer.device, layer.dtype)

    blocks = -(-int(batch.key_bounds.max()) // layer.block_size)
    table = torch.tensor(random.integers(2 * blocks, size=(len(rules), blocks)), dtype=torch.int32)
    key, value = (
        normal(2 * blocks, layer.block_size, layer.num_kv_heads, size).to(layer.kv_dtype)
        for size in (layer.head_size, layer.value_size)
    )
    query = 2 * normal(batch.num_rows, layer.num_heads, layer.head_size)
    scoring = Scoring(layer.head_size**-0.5)
    if layer.sinks:
        scoring = replace(scoring, sinks=normal(layer.num_heads))

    def result(one_launch: bool) -> torch.Tensor:
        out = query.new_full((*query.shape[:2], layer.value_size), torch.nan)
        calls = DirectCalls.of(batch, layer, table.to(layer.device), one_launch)
        calls.run(Operands(query, key, value, out, scoring))
        return out

    return torch.allclose(result(True), result(False), rtol=0, atol=_TOLERANCE)

"""Calls to torch-npu. Every argument that layers share is worked out once, when the call is made ready."""

from functools import cache
from typing import Any, NamedTuple

import torch

from vllm_attn_plugin.kernels.ascend.task import Launch, Task
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.batch import Ints
from vllm_attn_plugin.visibility.pieces import CAUSAL, FULL, Pieces

MASK_SIZE = 2048
NO_LIMIT = 2**31 - 1
# Values of `sparse_mode`. The last two align to the bottom right, and a band includes both its ends.
UNMASKED_MODE, CAUSAL_MODE, BAND_MODE = 0, 3, 4


class InferenceCall(NamedTuple):
    """`npu_fused_infer_attention_score_v2`, over a slice of packed keys or over rows of a block table."""

    keys: slice | None
    arguments: dict[str, Any]

    @classmethod
    def of(cls, pieces: Pieces, layer: LayerShape, keys: slice | torch.Tensor) -> "InferenceCall":
        arguments = _shared_arguments(pieces, layer, "pre_tokens", "next_tokens")
        arguments |= {"num_query_heads": layer.num_heads, "num_key_value_heads": layer.num_kv_heads}
        if isinstance(keys, slice):
            return cls(keys, arguments)
        return cls(None, arguments | {"block_table": keys} | cls.lengths_of(pieces.key_lens))

    @staticmethod
    def lengths_of(key_lens: Ints) -> dict[str, Any]:
        """The key lengths of a paged call. Unlike those of a packed call, they are not cumulative."""
        return {"actual_seq_kvlen": key_lens.tolist()}

    def attend(self, operands: Operands) -> torch.Tensor:
        result, log_sum_exp = torch.ops.npu.npu_fused_infer_attention_score_v2(**self._with(operands))
        return _with_sinks(result, log_sum_exp, operands.scoring.sinks)

    def capture(self, operands: Operands, launch: Launch) -> None:
        out, sinks = operands.out, operands.scoring.sinks
        log_sum_exp = None if sinks is None else out.new_empty(*out.shape[:2], 1, dtype=torch.float32)
        launch(Task.of_inference(self._with(operands), out, log_sum_exp))
        _with_sinks(out, log_sum_exp, sinks)

    def _with(self, operands: Operands) -> dict[str, Any]:
        key, value, scoring = operands.key, operands.value, operands.scoring
        if self.keys is None:  # A cache with four axes would be read as head-major.
            block_size, key, value = key.shape[1], key.flatten(2), value.flatten(2)
        else:
            block_size, key, value = 0, key[self.keys], value[self.keys]
        return self.arguments | {
            "query": operands.query.contiguous(),
            "key": key,
            "value": value,
            "block_size": block_size,
            "softmax_scale": scoring.scale,
            "return_softmax_lse": scoring.sinks is not None,
        }


def _with_sinks(
    result: torch.Tensor, log_sum_exp: torch.Tensor | None, sinks: torch.Tensor | None
) -> torch.Tensor:
    """Apply `sinks` to `result` in place: a sink only scales a row.

    The operator's own sinks would need bfloat16 and one of two head sizes.
    """
    if sinks is None or log_sum_exp is None:
        return result
    return result.mul_(torch.sigmoid(log_sum_exp - sinks[:, None]))


class TrainingCall(NamedTuple):
    """`npu_fusion_attention`, which takes float32 and more head sizes, but only packed keys."""

    keys: slice
    arguments: dict[str, Any]

    @classmethod
    def of(cls, pieces: Pieces, layer: LayerShape, keys: slice) -> "TrainingCall":
        return cls(keys, _shared_arguments(pieces, layer, "pre_tockens", "next_tockens"))  # sic

    def attend(self, operands: Operands) -> torch.Tensor:
        query, key, value, _, scoring = operands
        return torch.ops.npu.npu_fusion_attention(
            query.contiguous(),
            key[self.keys],
            value[self.keys],
            head_num=query.shape[1],
            scale=scoring.scale,
            sink=None if scoring.sinks is None else scoring.sinks.float(),
            **self.arguments,
        )[0]


def scatter(write: CacheWrite) -> None:
    """Write keys and values to the cache with torch-npu's operator, which skips negative slots.

    Its default `cache_mode` is for a blocked layout, not ours.
    """
    key, value, key_cache, value_cache, slots, _ = write
    torch.ops.npu.npu_scatter_pa_kv_cache(
        key.contiguous(), value.contiguous(), key_cache, value_cache, slots.contiguous(), cache_mode="Norm"
    )


def _shared_arguments(pieces: Pieces, layer: LayerShape, left_name: str, right_name: str) -> dict[str, Any]:
    arguments = {
        "input_layout": "TND",  # the only one in which a single row still honours its window
        "actual_seq_qlen": pieces.query_lens.cumsum().tolist(),
        "actual_seq_kvlen": pieces.key_lens.cumsum().tolist(),
        "sparse_mode": (mode := _sparse_mode(pieces)),
    }
    if mode != UNMASKED_MODE:
        arguments["atten_mask"] = _compressed_mask(layer.device)
    if mode == BAND_MODE:
        left, right = pieces.band
        arguments[left_name] = NO_LIMIT if left is None else min(left, NO_LIMIT)
        # A right edge of `rows` already reaches the last key. That avoids CANN's branch for no limit, which
        # vllm-ascend never uses, and which seems to lack a synchronisation.
        rows = int(pieces.query_lens.max())
        arguments[right_name] = rows if right is None else min(right, rows)
    return arguments


def _sparse_mode(pieces: Pieces) -> int:
    # Single rows see all their keys, and only without a mask does CANN run its kernel for decoding.
    if pieces.band == FULL or (pieces.band == CAUSAL and pieces.query_lens.max() == 1):
        return UNMASKED_MODE
    return CAUSAL_MODE if pieces.band == CAUSAL else BAND_MODE


@cache
def _compressed_mask(device: torch.device) -> torch.Tensor:
    """The one mask for every length and window. True hides a key."""
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.bool, device="cpu").triu_(1).to(device)

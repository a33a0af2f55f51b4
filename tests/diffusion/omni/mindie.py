"""A stand-in for the MindIE-SD functions that vllm-omni calls, with the traps of their Python source.

A mask is cast to bool, the scale defaults to that of the head size, and the laser operator ignores its mask.
"""

import os
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType

import torch

from tests.diffusion.oracle import expected, span_mask

LASER, LASER_MIN_LENGTH = "ascend_laser_attention", 2048


class MindIE(ModuleType):
    def __init__(self):
        super().__init__("mindiesd")
        self.__spec__ = ModuleSpec("mindiesd", None)
        self.calls = []  # the operators that ran

    def attention_forward(self, query, key, value, attn_mask=None, scale=None, *, opt_mode, op_type, layout):
        assert query.dtype == key.dtype == value.dtype
        (samples, rows, heads, head_size), keys = query.shape, key.shape[1]
        operator = os.environ.get("MINDIE_SD_FA_TYPE") or op_type
        if operator == LASER and min(rows, keys) < LASER_MIN_LENGTH:
            operator = "fused_attn_score"
        self.calls.append(operator)
        if attn_mask is not None:
            layouts = [(*axes, rows, keys) for axes in [(), (1, 1), (samples, 1), (samples, heads)]]
            assert attn_mask.shape in layouts, "the operator takes no mask of this layout"
        keep = None if attn_mask is None or operator == LASER else attn_mask.bool()
        return expected(query, key, value, keep, scale or head_size**-0.5).to(query.dtype)

    def attention_forward_varlen(self, query, key, value, query_starts, key_starts, softmax_scale):
        self.calls.append("varlen")
        parts = [
            expected(query[None, a:b], key[None, c:d], value[None, c:d], scale=softmax_scale)[0]
            for (a, b), (c, d) in zip(pairwise(query_starts), pairwise(key_starts), strict=True)
        ]
        return torch.cat(parts).to(query.dtype)


def padded_fusion_attention(query, key, value, *, atten_mask, scale, sparse_mode, input_layout, **others):
    """torch-npu's operator as vllm-omni calls it for a causal layer. True hides a key."""
    assert input_layout == "BSND" and sparse_mode in (1, 3) and atten_mask.dim() in (2, 4)
    keep = span_mask([[]], query.shape[1], key.shape[1]) if sparse_mode == 3 else ~atten_mask
    return [expected(query, key, value, keep, scale).to(query.dtype)]

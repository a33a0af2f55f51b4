"""A deployment's limits, from the engine's configuration."""

from dataclasses import replace

import psutil
import torch
from vllm.config import VllmConfig

from vllm_attn_plugin.checks.limits import Limits
from vllm_attn_plugin.kernels.shape import LayerShape


def limits_of(config: VllmConfig, blocks: int | None = None) -> Limits:
    scheduler, model = config.scheduler_config, config.model_config
    keys = model.max_model_len if model else Limits.keys
    return Limits(scheduler.max_num_seqs, scheduler.max_num_batched_tokens, keys, blocks)


def scratch_limits(config: VllmConfig, shape: LayerShape) -> Limits:
    """The self-check's limits, with as many blocks as the real cache, or as fit in half the free memory."""
    limits, cache = limits_of(config), config.cache_config
    if shape.block_size is None:
        return limits
    page = shape.block_size * shape.num_kv_heads * (shape.head_size + shape.value_size)
    # Rounded down to a power of two, so that every layer of a kind gets the same answer.
    room = 2 ** (max(_free_bytes(shape.device) // 2, 1).bit_length() - 1) // (page * shape.kv_dtype.itemsize)
    if cache.num_gpu_blocks:  # a runner may split each block into smaller ones for its kernel
        blocks = cache.num_gpu_blocks * max(cache.block_size // shape.block_size, 1)
    else:  # vllm-ascend's worker is not told the count, so assume that the layers share the free memory
        blocks = 4 * room // max(len(config.compilation_config.static_forward_context), 1)
    return replace(limits, blocks=max(min(blocks, room), 8))


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":  # capped, since other programs need host memory too, and it is slow to fill
        return min(psutil.virtual_memory().available, 2**28)
    return torch.get_device_module(device).mem_get_info(device)[0]

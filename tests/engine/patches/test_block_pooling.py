"""Voxtral Realtime's encoder layer, where each of the scheduler's tokens stands for several of its own."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from tests.support import checkpoints
from tests.support.layers import BLOCK, HEAD_SIZE, HEADS, RealLayer, common_metadata, keys

POOL = 2


def pooled_layer(config):
    from vllm.model_executor.models.whisper_causal import WhisperCausalAttentionWithBlockPooling

    options = {"block_pool_size": POOL, "per_layer_sliding_window": 5}
    return RealLayer(config, WhisperCausalAttentionWithBlockPooling, **options)


def test_a_pooled_layer_sees_its_window_across_steps(configure, engine_kernel):
    layer = pooled_layer(configure(checkpoints.QWEN2, engine_kernel))
    cache = torch.zeros(4, POOL * BLOCK, HEADS, 2 * HEAD_SIZE, dtype=torch.float16)
    layer.layer.kv_cache, seen = cache.transpose(1, 2), []
    for queries, length in ((3, 3), (1, 4)):
        step = layer.group.get_metadata_builder().build(0, common_metadata([queries], [length]))
        seen += layer.seen(SimpleNamespace(slot_mapping=step.slot_mapping), step)
    assert seen == [keys(max(row - 4, 0), row) for row in range(4 * POOL)]


def test_without_the_patch_vllm_rejects_our_backend(configure, monkeypatch):
    from vllm.model_executor.models import whisper_causal

    name = "create_whisper_attention_backend_with_block_pooling"
    # Past vLLM's cache too, which remembers what it accepted.
    monkeypatch.setattr(whisper_causal, name, inspect.unwrap(getattr(whisper_causal, name)))
    with pytest.raises(NotImplementedError, match="is not yet supported"):
        pooled_layer(configure(checkpoints.QWEN2, "torch"))

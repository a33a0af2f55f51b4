"""The comparison of latent blocks: whole, and on a sample of a long sequence's rows."""

import pytest

from tests.support import latent_models
from tests.support.engines import engine
from vllm_attn_plugin.blocks import block_call, comparison
from vllm_attn_plugin.cli.verify import model_check
from vllm_attn_plugin.platforms.cpu.patches import cpu_indexer


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(comparison, "WHOLE_ROWS", 320)
    monkeypatch.setattr(block_call, "CHUNK_ROWS", 211)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("build", [latent_models.v3, latent_models.glm5_shared], ids=["V3", "GLM-5"])
def test_right_blocks_pass_to_the_last_position(tmp_path, build, dtype):
    build(tmp_path)
    with engine(tmp_path, dtype=dtype) as llm:
        found = model_check.compare(llm, (), [])
    assert [(block.ok, block.reached) for block in found.blocks] == [(True, 511)] * 3, found.blocks
    assert [answer.ok for answer in found.answers] == [True] * 4, (found.answers, found.not_run)


def test_an_indexer_that_loses_far_keys_is_found(tmp_path, monkeypatch):
    def choose(query, weights, keys, lengths, count, own=cpu_indexer.choose):
        return own(query, weights, keys, lengths.clamp(max=400), count)

    latent_models.v32(tmp_path)
    monkeypatch.setattr(cpu_indexer, "choose", choose)
    with engine(tmp_path) as llm:
        blocks = model_check.compare(llm, (), []).blocks
    assert all(block.ok is False and 400 <= block.position < 430 for block in blocks), blocks

"""In bfloat16, the comparison names the one block that holds a planted fault, and says where it begins."""

from contextlib import ExitStack

import pytest
import torch

from tests.support import tiny_models
from tests.support.block_faults import FAULTS
from tests.support.engines import engine
from vllm_attn_plugin.blocks.record import DECODE, LATER_CHUNK, PREFILL
from vllm_attn_plugin.cli.verify import model_check

BEGINNINGS = {
    "positions wrap at 256": (256, LATER_CHUNK),
    "decoded rows are one position short": (24, DECODE),
    "each chunk counts from zero": (128, LATER_CHUNK),
    "one row is NaN": (200, LATER_CHUNK),
    "one row is zero": (77, PREFILL),
    "the last positions are clamped": (2991, LATER_CHUNK),
}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    shape = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = tiny_models.qwen3(folder, **shape, max_position_embeddings=3000)
    for name, weight in model.named_parameters():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            torch.nn.init.uniform_(weight, 1, 2)
    model.save_pretrained(folder)
    with engine(folder, dtype="bfloat16", max_model_len=3000, max_num_batched_tokens=1024) as llm:
        yield llm


@pytest.fixture
def blocks_alone(monkeypatch):
    monkeypatch.setattr(model_check, "_compare_answers", lambda *arguments: None)


def test_with_no_fault_each_block_is_right_to_the_last_position(llm):
    found = model_check.compare(llm, (), [])
    assert [(block.ok, block.reached) for block in found.blocks] == [(True, 2999)] * 3
    assert [answer.ok for answer in found.answers] == [True] * 4


@pytest.mark.parametrize("fault", FAULTS)
def test_the_block_is_named(llm, fault, blocks_alone):
    name = f"model.layers.{list(FAULTS).index(fault) % 3}.self_attn"
    with ExitStack() as undo:
        llm.apply_model(lambda model: FAULTS[fault](model.get_submodule(name), undo))
        wrong = [block for block in model_check.compare(llm, (), []).blocks if block.ok is False]
    assert [block.name for block in wrong] == [name]
    if fault in BEGINNINGS:
        assert (wrong[0].position, wrong[0].phases[0]) == BEGINNINGS[fault]

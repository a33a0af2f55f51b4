"""The block comparison on vllm-ascend's own runner and classes."""

from contextlib import ExitStack
from functools import partial

import pytest

from tests.platforms.ascend.on_runner.built import built_in_worker
from tests.support import latent_models, tiny_models
from tests.support.block_faults import FAULTS
from tests.support.engines import engine
from vllm_attn_plugin.cli.verify import model_check, recorder
from vllm_attn_plugin.engine.state import state_of


def test_it_passes_on_stock_and_names_a_wrong_block(tmp_path):
    tiny_models.qwen3(tmp_path)
    with engine(tmp_path, "auto", dtype="bfloat16") as llm, ExitStack() as undo:
        right = model_check.compare(llm, (), [])
        llm.apply_model(lambda model: FAULTS["positions are halved"](model.model.layers[1].self_attn, undo))
        wrong = model_check.compare(llm, (), [])
    assert [(block.ok, block.reached) for block in right.blocks] == [(True, 511)] * 2
    assert [answer.ok for answer in right.answers] == [True] * 4
    assert [block.ok for block in wrong.blocks] == [True, False]


@pytest.mark.parametrize(
    "build", [latent_models.v3, partial(latent_models.glm5, index_topk=2048)], ids=["V3", "GLM-5"]
)
def test_the_audit_and_the_recorder_attach_to_its_latent_classes(tmp_path, monkeypatch, build):
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm_ascend.ops.mla import AscendMultiHeadLatentAttention

    def register():
        monkeypatch.setitem(
            op_registry_oot, "MultiHeadLatentAttentionWrapper", AscendMultiHeadLatentAttention
        )

    def look(worker, model):
        recorder.start(worker, tmp_path, None, 1.0)
        return model, vars(worker)[recorder._ATTRIBUTE], state_of(worker.vllm_config)

    build(tmp_path, first_k_dense_replace=3, num_attention_heads=32, num_key_value_heads=32)
    model, recording, state = built_in_worker(tmp_path, look, register)
    assert isinstance(model.model.layers[0].self_attn.mla_attn, AscendMultiHeadLatentAttention)
    assert [(name, block.is_text) for name, block in recording.described.items()] == [
        (f"model.layers.{index}.self_attn", True) for index in range(3)
    ]
    assert (state.unchecked_reason, state.not_compared) == (None, [])
    assert {finding.name for finding in state.findings} <= {"glm5_pairs"}  # with transformers 5.5

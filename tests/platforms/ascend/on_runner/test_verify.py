"""The block comparison on vllm-ascend's own runner and classes."""

from contextlib import ExitStack
from functools import partial

import pytest

from tests.support import latent_models, tiny_models
from tests.support.block_faults import FAULTS
from tests.support.engines import engine
from tests.support.layers import building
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


class BuiltError(Exception):
    """Carries the worker out of start-up, once it has its model. The stand-in has no latent operators."""


@pytest.mark.parametrize(
    "build", [latent_models.v3, partial(latent_models.glm5, index_topk=2048)], ids=["V3", "GLM-5"]
)
def test_the_audit_and_the_recorder_attach_to_its_latent_classes(tmp_path, monkeypatch, build):
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.v1.worker.worker_base import WorkerWrapperBase
    from vllm_ascend.ops.mla import AscendMultiHeadLatentAttention

    def load_model(worker):
        monkeypatch.setitem(
            op_registry_oot, "MultiHeadLatentAttentionWrapper", AscendMultiHeadLatentAttention
        )
        with building(worker.vllm_config):
            worker.model_runner.model = model = initialize_model(worker.vllm_config)
        recorder.start(worker, tmp_path, None, 1.0)
        raise BuiltError(model, vars(worker)[recorder._ATTRIBUTE], state_of(worker.vllm_config))

    build(tmp_path, first_k_dense_replace=3, num_attention_heads=32, num_key_value_heads=32)
    monkeypatch.setattr(WorkerWrapperBase, "load_model", lambda self: load_model(self.worker), raising=False)
    with pytest.raises(BuiltError) as built, engine(tmp_path, "auto", dtype="bfloat16", enforce_eager=True):
        pass
    model, recording, state = built.value.args
    assert isinstance(model.model.layers[0].self_attn.mla_attn, AscendMultiHeadLatentAttention)
    assert [(name, block.is_text) for name, block in recording.described.items()] == [
        (f"model.layers.{index}.self_attn", True) for index in range(3)
    ]
    assert (state.unchecked_reason, state.not_compared) == (None, [])
    assert {finding.name for finding in state.findings} <= {"glm5_pairs"}  # with transformers 5.5

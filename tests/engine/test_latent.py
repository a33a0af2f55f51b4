"""Latent and sparse models in the real engine on the CPU, against transformers."""

from dataclasses import replace
from functools import partial

import pytest

from tests.support import latent_models as models
from tests.support.engines import engine, generate, generation_error, token_prompts
from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.route_table import Verdict

pytest.importorskip("vllm")

from vllm_attn_plugin.engine.report.routes import worker_report
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.kernels.latent import in_torch

OTHER_THETA = {"rope_parameters": models.PLAIN | {"rope_theta": 1.1e4}}
SMALL = {"max_num_batched_tokens": 48, "max_num_seqs": 8}


def answers(llm):
    """Chunked, mixed batches, and then a prompt that hits the prefix cache."""
    prompts = token_prompts(5, 70, 150)
    first, _, last = (each["prompt_token_ids"] for each in prompts)
    outputs = generate(llm, prompts, 6) + generate(llm, [{"prompt_token_ids": last[:135] + first}], 6)
    assert outputs[-1].num_cached_tokens == 128
    return outputs


def gap(outputs, model):
    return max(generation_error(output, model, use_cache=False) for output in outputs)


@pytest.mark.parametrize(
    ("build", "wrong"),
    [
        (models.v2, {"rope_parameters": models.YARN | {"mscale": 1.05, "mscale_all_dim": 1.05}}),
        (models.v3, {"rope_interleave": False}),
        (models.glm_flash, OTHER_THETA),
        (models.v32, {"index_topk": 25}),
        (models.glm5, {"index_topk": 23}),
        (models.glm5_shared, {"index_topk": 25}),
    ],
    ids=["V2", "V3", "GLM-4.7-Flash", "V3.2", "GLM-5", "GLM-5 with shared lists"],
)
def test_it_is_checked_probed_and_right(tmp_path, build, wrong):
    model = build(tmp_path)
    with engine(tmp_path, "auto", dtype="float32", **SMALL) as llm:
        outputs, (report,) = answers(llm), llm.collective_rpc(worker_report)
        assert not state_of(llm.llm_engine.vllm_config).findings
    assert {(route.kernel, route.verdict) for route in report.routes} == {("torch", Verdict.PASSED)}
    assert (report.unchecked_reason, report.coverage.unread) == (None, ())
    assert {"scale", "positions", "top_k"} <= set(report.coverage.compared)
    assert gap(outputs, model) < 1e-3 < gap(outputs, build(None, **wrong)) / 4


@pytest.mark.parametrize(
    ("build", "mend"),
    [
        (
            partial(models.build, "GlmMoeDsa", **models.INDEX, rope_parameters=models.PLAIN),
            "indexer_rotation",
        ),
        (partial(models.v3, rope_interleave=False), "rotation"),
        (partial(models.v3, rope_parameters=models.YARN | {"attention_factor": 1.0}), "scale"),
        (
            partial(models.v32, rope_parameters=models.YARN | {"attention_factor": 1.2}),
            "rotation,indexer_rotation",
        ),
    ],
    ids=["an indexer in pairs", "halves", "YaRN's factor", "YaRN's magnitude, in the indexer too"],
)
def test_a_mend_makes_it_right(tmp_path, monkeypatch, build, mend):
    model = build(tmp_path)
    with engine(tmp_path, **SMALL) as llm:
        assert [finding.name for finding in state_of(llm.llm_engine.vllm_config).findings] == mend.split(",")
        assert gap(answers(llm), model) < 1e-3
    monkeypatch.setenv(settings.SKIP_VARIABLE, f"{mend},unlike_reference")
    with engine(tmp_path, **SMALL) as llm:
        assert gap(answers(llm), model) > 0.05


def test_lists_that_vllm_would_not_share_are_refused_with_the_override(tmp_path):
    model = models.glm5(tmp_path, indexer_types=["full", "shared", "full"])
    with pytest.raises(NotImplementedError, match='"index_topk_pattern": "FSF"'), engine(tmp_path):
        pass
    with engine(tmp_path, hf_overrides={"index_topk_pattern": "FSF"}, **SMALL) as llm:
        assert gap(answers(llm), model) < 1e-3


@pytest.mark.parametrize("cache", ["fp8", "fp8_ds_mla"])
def test_an_fp8_cache(tmp_path, cache):
    model = models.v3(tmp_path, first_k_dense_replace=3, rope_parameters=models.PLAIN)
    with engine(tmp_path, kv_cache_dtype=cache, **SMALL) as llm:
        assert 1e-3 < gap(answers(llm), model) < 0.2


def test_the_triton_kernel(tmp_path):
    model = models.v32(tmp_path, num_hidden_layers=1)
    with engine(tmp_path, "triton", **SMALL) as llm:
        assert llm.collective_rpc(worker_report)[0].routes[0].kernel == "triton"
        assert gap(generate(llm, token_prompts(3, 50), 2), model) < 1e-3


def shorter(call):
    (source,) = call.sources
    lengths = (source.slots >= 0).sum(1) if source.lengths is None else source.lengths
    return replace(call, sources=(source._replace(lengths=lengths - 1),))


def wrapped(call):
    slots = call.sources[0].slots
    return replace(call, sources=(call.sources[0]._replace(slots=slots.where(slots < 0, slots % 4096)),))


@pytest.mark.parametrize(
    ("build", "fault", "words"),
    [
        (models.v3, shorter, r"saw marked keys .*; the model asks for marked keys"),
        (models.v3, lambda call: replace(call, scale=call.scale * 1.2), "other weights"),
        (models.v32, shorter, "saw marked keys"),
        (models.v32, wrapped, "saw marked keys none"),
    ],
    ids=["a range one key short", "the scale", "a list one key short", "offsets that wrap"],
)
def test_the_probe_stops_a_wrong_kernel(tmp_path, monkeypatch, build, fault, words):
    build(tmp_path)
    monkeypatch.setattr(in_torch, "attend", lambda call, own=in_torch.attend: own(fault(call)))
    with pytest.raises(RuntimeError, match=words), engine(tmp_path):
        pass

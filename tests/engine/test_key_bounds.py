"""Under speculation the host knows only upper bounds for a decoding request's keys. The device is right."""

import pytest

from tests.support import tiny_models
from tests.support.engines import (
    TOLERANCE,
    assert_generates_like,
    dtype_for,
    engine,
    generate,
    generation_error,
    token_prompts,
)
from tests.support.layers import allow_float16
from tests.support.vendors import fused
from vllm_attn_plugin import settings

pytest.importorskip("vllm")

REJECTED_DRAFTS = 3


@pytest.fixture
def loose_bounds(monkeypatch):
    """The CPU runner cannot speculate, so its steps are made to look as if every draft had been rejected."""
    from vllm_attn_plugin.engine.backend.builder import PluginMetadataBuilder

    build, loosened = PluginMetadataBuilder.build, []

    def build_loosely(builder, common_prefix_len, common_attn_metadata, **options):
        common = common_attn_metadata
        excess = REJECTED_DRAFTS * (common.query_start_loc_cpu.diff() == 1)
        loosened.append(bool(excess.any()))
        bounds = common.seq_lens_cpu_upper_bound + excess
        loose = common.replace(seq_lens_cpu_upper_bound=bounds, max_seq_len=int(bounds.max()))
        return build(builder, common_prefix_len, loose, **options)

    monkeypatch.setattr(PluginMetadataBuilder, "build", build_loosely)
    yield
    assert any(loosened)


def builders(llm):
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    return [group.get_metadata_builder() for groups in runner.attn_groups for group in groups]


def as_under_speculation(llm, speculating=True):
    for builder in builders(llm):
        builder._bounds_are_exact = not speculating


def test_a_windowed_decoder_follows_the_devices_lengths(kernel, tmp_path, monkeypatch, loose_bounds):
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")  # slower than the model in Triton's interpreter
    reference, prompts = tiny_models.mistral(tmp_path), token_prompts(5, 62)
    with engine(tmp_path, kernel, max_num_batched_tokens=32) as llm, fused(kernel):
        as_under_speculation(llm)
        assert_generates_like(reference, generate(llm, prompts, max_tokens=4), kernel)
        if kernel in ("torch", "ascend"):  # these plan on the host, and would be wrong to trust its bounds
            as_under_speculation(llm, False)
            (output,) = generate(llm, prompts[1:], max_tokens=4)
            assert not generation_error(output, reference) < 2 * TOLERANCE[dtype_for(kernel)]


def test_an_image_is_prefilled_beside_a_request_with_a_loose_bound(
    engine_kernel, tmp_path, monkeypatch, loose_bounds
):
    from tests.engine.test_images import error, prompt

    allow_float16(monkeypatch)
    # The probes run before the builders are told of speculation, and would rightly refuse the loose bounds.
    monkeypatch.setenv(settings.SKIP_VARIABLE, "correction_probe,wrong_layer")
    model, tolerance = tiny_models.gemma3(tmp_path), TOLERANCE[dtype_for(engine_kernel)]
    pictured = prompt(f"{tiny_models.text(30)} <start_of_image> w4 w5", 1)
    with engine(tmp_path, engine_kernel, max_num_batched_tokens=32) as llm, fused(engine_kernel):
        as_under_speculation(llm)
        text_only, with_image = generate(llm, [*token_prompts(9), pictured])
    assert max(generation_error(text_only, model[0]), error(model, pictured, with_image)) < tolerance

"""Models that vLLM alone builds wrongly match transformers, and stop matching once their mend is skipped."""

import pytest
import torch
import transformers

from tests.support import tiny_models
from tests.support.engines import TOLERANCE, engine, generate, generation_error, prompt_error, token_prompts
from tests.support.pooling import embedding_errors, mean_pooling
from tests.support.remote_code import add_code
from tests.support.tiny_models import SHAPE, tiny
from vllm_attn_plugin import settings

pytest.importorskip("vllm")


QWEN3 = tiny("Qwen3ForCausalLM", use_sliding_window=True, sliding_window=16, max_window_layers=1)
HRM = tiny("HrmTextForCausalLM", SHAPE, head_dim=64, H_cycles=1, L_cycles=1)
CAUSAL_HRM = tiny("HrmTextForCausalLM", SHAPE, head_dim=64, H_cycles=1, L_cycles=1, prefix_lm=False)
LLAMA4 = tiny(
    "Llama4ForCausalLM",
    attention_chunk_size=128,
    moe_layers=[],
    intermediate_size_mlp=128,
    no_rope_layers=[1, 0],
    pad_token_id=0,
)
# Its sliding layers have twice the KV heads that its config states.
MIMO = tiny("MiMoV2FlashForCausalLM", v_head_dim=32, sliding_window=16, mlp_layer_types=["dense"] * 2)
# The model, the engine's options, the prompts' lengths, and the mend.
GENERATING = {
    "Qwen3 with one sliding layer": (QWEN3, {}, [70], "window"),
    "Llama 4 on transformers' code": (LLAMA4, {"model_impl": "transformers"}, [300, 20], "chunks"),
    "MiMo on transformers' code": (MIMO, {"model_impl": "transformers"}, [40], "kv_heads"),
    "HRM-Text with a causal prompt": (CAUSAL_HRM, {}, [40], "bidirectional_prompt"),
    "GPT-2, unscaled": (tiny("GPT2LMHeadModel", SHAPE, scale_attn_weights=False), {}, [40], "scale"),
}
POOLING = {
    "Gemma 2": (tiny("Gemma2Model", is_causal=False, sliding_window=16), "direction"),
    "Granite": (tiny("GraniteForCausalLM", is_causal=False), "direction"),
    "Mistral": (tiny("MistralModel", is_causal=False, sliding_window=16), "window"),
    "BERT as a decoder": (tiny("BertModel", SHAPE, is_decoder=True), "direction"),
}


def findings(llm):
    from vllm_attn_plugin.engine.state import state_of

    state = state_of(llm.llm_engine.vllm_config)
    assert state.checked, state.unchecked_reason
    return {(finding.name, finding.outcome.value) for finding in state.findings}


@pytest.mark.parametrize("skipped", [False, True], ids=["mended", "skipped"])
@pytest.mark.parametrize(("build", "options", "lengths", "mend"), GENERATING.values(), ids=GENERATING)
def test_generation(tmp_path, monkeypatch, build, options, lengths, mend, skipped):
    reference = build(tmp_path)
    monkeypatch.setenv(settings.SKIP_VARIABLE, mend * skipped)
    with engine(tmp_path, **options) as llm:
        assert (mend, "skipped" if skipped else "mended") in findings(llm)
        error = max(generation_error(output, reference) for output in generate(llm, token_prompts(*lengths)))
    assert error > 0.1 if skipped else error < TOLERANCE["float32"]


@pytest.mark.parametrize("skipped", [False, True], ids=["mended", "skipped"])
@pytest.mark.parametrize(("build", "mend"), POOLING.values(), ids=POOLING)
def test_pooling(tmp_path, monkeypatch, build, mend, skipped):
    reference = build(tmp_path).base_model
    monkeypatch.setenv(settings.SKIP_VARIABLE, mend * skipped)
    with engine(tmp_path, **mean_pooling()) as llm:
        assert (mend, "skipped" if skipped else "mended") in findings(llm)
        error = max(embedding_errors(llm, token_prompts(70, 9), reference))
    assert error > 0.01 if skipped else error < 1e-4


def test_a_mended_window_reaches_the_cache_and_its_reuse(tmp_path):
    reference = QWEN3(tmp_path)
    with engine(tmp_path, max_num_batched_tokens=32, block_size=16) as llm:
        groups = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
        assert len(groups) == 2  # the sliding layer frees its blocks
        outputs = [generate(llm, token_prompts(100))[0] for _ in range(2)]
    assert outputs[1].num_cached_tokens > 0
    assert max(generation_error(output, reference) for output in outputs) < TOLERANCE["float32"]


@pytest.mark.parametrize("parallelism", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_mend_holds_on_two_ranks(tmp_path, parallelism):
    reference = QWEN3(tmp_path)
    with engine(tmp_path, **{parallelism: 2}) as llm:
        (output,) = generate(llm, token_prompts(70))
    assert generation_error(output, reference) < TOLERANCE["float32"]


@pytest.fixture(scope="module")
def paligemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paligemma")
    return folder, *tiny_models.paligemma(folder)


@pytest.mark.parametrize("skipped", [False, True], ids=["mended", "skipped"])
def test_all_of_a_prompt_is_bidirectional(paligemma, monkeypatch, skipped):
    folder, reference, processor = paligemma
    image = tiny_models.noise_image(0)
    pixels = processor.image_processor(image, return_tensors="pt").pixel_values
    prompts = [{"prompt": tiny_models.text(14), "multi_modal_data": {"image": image}}, *token_prompts(40)]
    monkeypatch.setenv(settings.SKIP_VARIABLE, "bidirectional_prompt" * skipped)
    with engine(folder, max_num_batched_tokens=32) as llm:
        with_image, without = generate(llm, prompts)
    errors = [prompt_error(with_image, reference, pixel_values=pixels), prompt_error(without, reference)]
    assert min(errors) > 0.1 if skipped else max(errors) < TOLERANCE["float32"], errors


def test_a_prompt_model_pools_bidirectionally(paligemma):
    folder, reference, _ = paligemma
    with engine(folder, **mean_pooling()) as llm:
        types = torch.zeros(1, 30, dtype=torch.long)
        assert max(embedding_errors(llm, token_prompts(30), reference.model, token_type_ids=types)) < 1e-4


@pytest.mark.parametrize("skipped", [False, True], ids=["mended", "skipped"])
def test_a_bidirectional_prompt_is_never_cut(tmp_path, monkeypatch, skipped):
    reference = HRM(tmp_path)
    monkeypatch.setenv(settings.SKIP_VARIABLE, "whole_prompts" * skipped)
    with engine(tmp_path, max_num_batched_tokens=53) as llm:
        if skipped:  # the request would then wait for ever
            if llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens >= 70:
                pytest.skip("this vLLM raises the budget itself")
            return
        (output,) = generate(llm, token_prompts(70))
    types = torch.tensor([[1] * 70 + [0] * 8])
    assert generation_error(output, reference, token_type_ids=types) < TOLERANCE["float32"]


def test_a_preempted_answer_stays_out_of_its_bidirectional_prompt(tmp_path):
    reference = HRM(tmp_path)
    small_cache = {"block_size": 16, "num_gpu_blocks_override": 6, "max_model_len": 64}
    with engine(tmp_path, disable_log_stats=False, **small_cache) as llm:
        outputs = generate(llm, token_prompts(20, 20), max_tokens=24)
        assert any(each.value for each in llm.get_metrics() if each.name == "vllm:num_preemptions")
    types = torch.tensor([[1] * 20 + [0] * 24])
    errors = [generation_error(output, reference, token_type_ids=types) for output in outputs]
    assert max(errors) < TOLERANCE["float32"]


def test_a_remote_embedder_that_passes_a_mask_of_zeros_is_bidirectional(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    tiny("Qwen2Model")(tmp_path)
    rotation = "        cos, sin = position_embeddings\n"
    zeros = "        attention_mask = hidden_states.new_zeros(1, 1, 1, hidden_states.shape[1])\n"
    add_code(tmp_path, "Qwen2", {rotation: zeros + rotation})
    reference = transformers.AutoModel.from_pretrained(
        tmp_path, trust_remote_code=True, attn_implementation="eager"
    )
    with engine(tmp_path, trust_remote_code=True, **mean_pooling()) as llm:
        assert ("direction", "mended") in findings(llm)
        assert max(embedding_errors(llm, token_prompts(70, 9), reference)) < 1e-4

"""Each kind of rule in the real engine, against transformers. Vendors' kernels run these too."""

import pytest
import torch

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

pytest.importorskip("vllm")


def test_decoder_with_chunked_prefill_and_prefix_caching(engine_kernel, tmp_path):
    reference = tiny_models.mistral(tmp_path, window=None)
    cold, other = token_prompts(300, 45)
    warm = {"prompt_token_ids": cold["prompt_token_ids"][:270] + other["prompt_token_ids"]}
    with engine(tmp_path, engine_kernel, max_num_batched_tokens=100, enable_prefix_caching=True) as llm:
        outputs = generate(llm, [cold, other]) + generate(llm, [warm])
    assert outputs[-1].num_cached_tokens == 256
    assert_generates_like(reference, outputs, engine_kernel)


def test_sliding_window(engine_kernel, tmp_path):
    reference = tiny_models.mistral(tmp_path)
    with engine(tmp_path, engine_kernel, max_num_batched_tokens=64) as llm:
        assert_generates_like(reference, generate(llm, token_prompts(5, 20, 200)), engine_kernel)


@pytest.mark.parametrize("build", [tiny_models.gemma2, tiny_models.bloom], ids=["soft cap", "ALiBi"])
def test_score_options(build, tmp_path):
    reference = build(tmp_path)
    with engine(tmp_path, max_num_batched_tokens=64) as llm:
        assert_generates_like(reference, generate(llm, token_prompts(5, 90)))


def test_windowed_encoder(engine_kernel, tmp_path):
    reference = tiny_models.modernbert(tmp_path)
    prompts = token_prompts(5, 40, 150)
    with engine(tmp_path, engine_kernel, runner="pooling", pooler_config=mean_pooling()) as llm:
        outputs = llm.embed(prompts, use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        with torch.no_grad():
            expected = reference(torch.tensor([prompt["prompt_token_ids"]])).last_hidden_state[0].mean(0)
        error = (torch.tensor(output.outputs.embedding) - expected).abs().max()
        assert error < TOLERANCE[dtype_for(engine_kernel)]


def test_two_images(engine_kernel, tmp_path):
    reference, processor = tiny_models.gemma3(tmp_path)
    images = [tiny_models.noise_image(seed) for seed in (1, 2)]
    text = "w1 w2 w3 <start_of_image> w4 w5 <start_of_image> w6 w7"
    prompt = {"prompt": text, "multi_modal_data": {"image": images}}
    options = {"limit_mm_per_prompt": {"image": 2}, "max_num_batched_tokens": 32}
    with engine(tmp_path, engine_kernel, **options) as llm:
        with_images, text_only = generate(llm, [prompt, *token_prompts(30)])

    pixels = processor(text=text, images=images, return_tensors="pt")["pixel_values"]
    ids = torch.tensor([[*with_images.prompt_token_ids, *with_images.outputs[0].token_ids]])
    in_image = (ids == reference.config.image_token_index).long()
    tolerance = TOLERANCE[dtype_for(engine_kernel)]
    assert in_image.sum() == 32
    assert generation_error(with_images, reference, pixel_values=pixels, token_type_ids=in_image) < tolerance
    assert (
        generation_error(with_images, reference, pixel_values=pixels, token_type_ids=0 * in_image)
        > 2 * tolerance
    )
    assert_generates_like(reference, [text_only], engine_kernel)


def test_triton_under_its_interpreter(tmp_path):
    reference = tiny_models.mistral(tmp_path)
    with engine(tmp_path, "triton", max_num_batched_tokens=64) as llm:
        assert_generates_like(reference, generate(llm, token_prompts(5, 90), max_tokens=4))


def mean_pooling():
    from vllm.config import PoolerConfig

    return PoolerConfig(seq_pooling_type="MEAN", use_activation=False)

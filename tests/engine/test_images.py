"""Tiny Gemma 3 and Gemma 4 with images in the real engine, cold and from the prefix cache."""

import pytest
import torch

from tests.support import tiny_models
from tests.support.engines import TOLERANCE, dtype_for, engine, generate, generation_error, token_prompts
from tests.support.layers import allow_float16
from tests.support.tiny_models import noise_image, text
from tests.support.vendors import fused

pytest.importorskip("vllm")

HIT = 256  # the end of a block on every kernel


def prompt(words, *seeds):
    return {"prompt": words, "multi_modal_data": {"image": [noise_image(seed) for seed in seeds]}}


def error(model, request, output, spans=True):
    """How far `output` is from transformers, with or without bidirectional images."""
    reference, processor = model
    inputs = processor(
        text=request["prompt"], images=request["multi_modal_data"]["image"], return_tensors="pt"
    )
    ids = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids]])
    in_image = (ids == reference.config.image_token_id).long() * spans
    pixels = {name: inputs[name] for name in ("pixel_values", "image_position_ids") if name in inputs}
    types = next(name for name in inputs if name.endswith("token_type_ids"))
    return generation_error(output, reference, **pixels, **{types: in_image})


def cold_then_warm(llm, model, before, marker):
    """Two requests that part just after one image, which straddles `HIT`."""
    requests = [prompt(f"{text(before)} {marker} {text(6, first)}", 3) for first in (0, 50)]
    outputs = [generate(llm, [request])[0] for request in requests]
    assert outputs[0].prompt_token_ids[HIT - 1 : HIT + 1] == [model[0].config.image_token_id] * 2
    return list(zip(requests, outputs, strict=True))


@pytest.mark.platform("ascend")
def test_gemma3_with_two_images_and_a_cache_hit_inside_one(engine_kernel, tmp_path, monkeypatch):
    allow_float16(monkeypatch)
    model, tolerance = tiny_models.gemma3(tmp_path), TOLERANCE[dtype_for(engine_kernel)]
    two = prompt("w1 w2 w3 <start_of_image> w4 w5 <start_of_image> w6 w7", 1, 2)
    options = {"limit_mm_per_prompt": {"image": 2}, "max_num_batched_tokens": 32}
    with engine(tmp_path, engine_kernel, **options) as llm, fused(engine_kernel):
        with_images, text_only = generate(llm, [two, *token_prompts(30)])
        cold, warm = cold_then_warm(llm, model, HIT - 10, "<start_of_image>")
    assert warm[1].num_cached_tokens == HIT
    assert generation_error(text_only, model[0]) < tolerance
    for answer in ((two, with_images), cold, warm):
        assert error(model, *answer) < tolerance
    assert error(model, two, with_images, spans=False) > 2 * tolerance


def unclamped_masks(config, block_sequence_ids, **_):
    """Gemma 3's masks as vLLM defines them. transformers also holds a long image to the window."""
    position, image = torch.arange(block_sequence_ids.shape[1]), block_sequence_ids[0]
    back, shared = position[:, None] - position, (image[:, None] == image) & (image >= 0)
    near = {"full_attention": back >= 0, "sliding_attention": (back >= 0) & (back < config.sliding_window)}
    return {kind: (seen | shared).float().log()[None, None] for kind, seen in near.items()}


def test_gemma3_with_an_image_longer_than_the_window(tmp_path, monkeypatch):
    masks = "transformers.models.gemma3.modeling_gemma3.create_masks_for_vision_model"
    model, tolerance = tiny_models.gemma3(tmp_path, window=8, image_side=8), TOLERANCE["float32"]
    with engine(tmp_path, block_size=16, max_num_batched_tokens=80) as llm:
        cold, warm = cold_then_warm(llm, model, HIT - 58, "<start_of_image>")
        assert llm.reset_prefix_cache()
        del llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.get_computed_blocks
        _, unguarded = cold_then_warm(llm, model, HIT - 58, "<start_of_image>")
    monkeypatch.setattr(masks, unclamped_masks)
    assert warm[1].num_cached_tokens <= HIT - 58 < unguarded[1].num_cached_tokens == HIT
    assert max(error(model, *cold), error(model, *warm)) < tolerance
    assert not error(model, *unguarded) < 2 * tolerance


def test_gemma3_with_two_images_back_to_back_and_room_for_one(tmp_path):
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError

    model = tiny_models.gemma3(tmp_path, window=128, image_side=8)
    requests = {
        "two": prompt("w1 <start_of_image><start_of_image> w2", 1, 2),
        "one": prompt("<start_of_image> w3", 3),
    }
    # Its crops make one item of three images.
    cropped = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    wide = {"prompt": "<start_of_image>", "multi_modal_data": {"image": noise_image(4).resize((64, 32))}}
    greedy = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=4)
    with engine(tmp_path, max_num_batched_tokens=80, limit_mm_per_prompt={"image": 2}) as llm:
        with pytest.raises(VLLMValidationError, match=r"too small for one image|encoder cache"):
            generate(llm, [wide | {"mm_processor_kwargs": cropped}])
        for name, request in requests.items():
            llm.llm_engine.add_request(name, request, greedy)
        # A fixed number of steps, so that a request that waits for ever fails the test.
        done = {out.request_id: out for _ in range(20) for out in llm.llm_engine.step() if out.finished}
    assert done.keys() == requests.keys()
    assert max(error(model, requests[name], done[name]) for name in done) < TOLERANCE["float32"]


def test_gemma4_with_an_image_longer_than_the_window(engine_kernel, tmp_path):
    from vllm.exceptions import VLLMValidationError

    model, tolerance = tiny_models.gemma4(tmp_path), TOLERANCE[dtype_for(engine_kernel)]
    options = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "max_num_batched_tokens": 70}
    with engine(tmp_path, engine_kernel, **options) as llm, fused(engine_kernel):
        cold, warm = cold_then_warm(llm, model, HIT - 56, "<image_soft_token>")
        # Its 70 embeddings pass the engine's check. With the two markers, it would never be scheduled.
        wide = {
            "prompt": "<image_soft_token>",
            "multi_modal_data": {"image": noise_image(1).resize((80, 56))},
        }
        with pytest.raises(VLLMValidationError, match="=70 is too small for one image of 72 tokens"):
            generate(llm, [wide])
    assert warm[1].num_cached_tokens == HIT
    assert max(error(model, *cold), error(model, *warm)) < tolerance
    assert error(model, *cold, spans=False) > 2 * tolerance


def test_a_request_fails_alone_if_its_scheduler_cuts_its_image(tmp_path):
    from vllm.v1.core.sched.scheduler import Scheduler

    class Cutting(Scheduler):
        """It ends a prompt's first chunk after 20 tokens."""

        def _try_schedule_encoder_inputs(self, request, computed, *args, **kwargs):
            inputs, rows, *rest = super()._try_schedule_encoder_inputs(request, computed, *args, **kwargs)
            return inputs, min(rows, 20) if computed == 0 and cuts else rows, *rest

    model, cuts = tiny_models.gemma3(tmp_path), True
    first, second = (prompt(f"{text(8)} <start_of_image> {text(6, start)}", 1) for start in (0, 50))
    with engine(tmp_path, strict=False, scheduler_cls=Cutting, block_size=16) as llm:
        *failed, text_only = generate(llm, [first, second, *token_prompts(30)])
        cuts = False
        (again,) = generate(llm, [first])
    assert [(each.outputs[0].finish_reason, each.outputs[0].token_ids) for each in failed] == [
        ("error", [])
    ] * 2
    assert generation_error(text_only, model[0]) < TOLERANCE["float32"]
    assert error(model, first, again) < TOLERANCE["float32"]  # no wrong key stayed in the prefix cache

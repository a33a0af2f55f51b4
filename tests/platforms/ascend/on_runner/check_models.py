"""Models that `auto` takes, on vllm-ascend's runner."""

from tests.engine.test_images import error, prompt
from tests.support import tiny_models
from tests.support.engines import TOLERANCE, engine, generate, generation_error, token_prompts
from tests.support.vendors import fused


def test_gemma4_whose_two_kinds_of_layer_share_one_pool(tmp_path):
    model = tiny_models.gemma4(tmp_path)
    request = prompt(f"{tiny_models.text(90)} <image_soft_token> w1 w2", 3)
    options = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "max_num_batched_tokens": 70}
    with engine(tmp_path, "auto", **options) as llm, fused("ascend"):
        (output,) = generate(llm, [request], max_tokens=3)
    assert error(model, request, output) < TOLERANCE["float16"]
    assert error(model, request, output, spans=False) > 2 * TOLERANCE["float16"]


def test_a_soft_cap_runs_on_torch_over_its_cache(tmp_path, caplog):
    reference = tiny_models.gemma2(tmp_path)
    with engine(tmp_path, "auto", strict=False, dtype="float32", max_num_batched_tokens=100) as llm:
        outputs = generate(llm, token_prompts(5, 140), max_tokens=3)
    assert max(generation_error(output, reference) for output in outputs) < TOLERANCE["float32"]
    assert sum("lacks soft cap" in message for message in caplog.messages) == 1

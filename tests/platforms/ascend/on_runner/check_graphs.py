"""Full graphs on vllm-ascend's runner."""

import transformers

from tests.platforms.ascend.on_runner.graphs import full_graphs, replaying
from tests.support import tiny_models
from tests.support.engines import TOLERANCE, engine, generate, generation_error, token_prompts


def test_the_stock_backend_replays_on_the_stand_in(tmp_path):
    tiny_models.mistral(tmp_path)
    unwindowed = {"sliding_window": None}
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32", **unwindowed)
    with engine(tmp_path, "auto", hf_overrides=unwindowed, **full_graphs(4)) as llm, replaying(4):
        outputs = generate(llm, token_prompts(5, 40, 126), max_tokens=5)
    assert max(generation_error(output, reference) for output in outputs) < TOLERANCE["float16"]

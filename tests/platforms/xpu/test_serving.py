"""The real engine on the CPU reaches Intel's operators, and nothing else computes its attention."""

import pytest

from tests.support import tiny_models
from tests.support.engines import assert_generates_like, engine, generate, token_prompts

pytestmark = pytest.mark.only_on("xpu")


def test_every_layer_of_every_step_is_one_write_and_one_fused_call(tmp_path):
    from xpu_standin import CALLS

    reference = tiny_models.mistral(tmp_path)
    with engine(tmp_path, "xpu") as llm:
        CALLS.clear()
        outputs = generate(llm, token_prompts(70, 5), max_tokens=3)
    assert_generates_like(reference, outputs, "xpu")

    def step(kernel, rows):
        return [("reshape_and_cache_flash", (), rows), ("varlen_fwd", (kernel,), rows)] * 2  # layers

    assert [call[:3] for call in CALLS] == step("prefill", 75) + 2 * step("decode", 2)
    assert len({call.key_address for call in CALLS}) == 2  # each layer's cache, never a copy

"""Under `auto`, speculation starts, verifies its drafts in full graphs, and matches transformers."""

import pytest
import torch
import torch_npu

from tests.engine.test_images import error, prompt
from tests.platforms.ascend.on_runner import models
from tests.platforms.ascend.on_runner.device import HAS_V1_RUNNER
from tests.platforms.ascend.on_runner.graphs import full_graphs, replaying
from tests.platforms.ascend.on_runner.stock import backends, stays_stock, uncorrected
from tests.platforms.ascend.on_runner.test_models import CLOSE, EAGER, worst
from tests.support import tiny_models
from tests.support.engines import engine, generate, token_prompts
from tests.support.layers import allow_float16
from vllm_attn_plugin.platforms.ascend import release
from vllm_attn_plugin.platforms.ascend.patches import ascend_v1_spans

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3, "prompt_lookup_min": 1}
# Nearly every token is in these prompts, so n-grams find a draft at each step.
PROMPTS = [{"prompt_token_ids": list(range(first, 256))} for first in (3, 8)]
# Two requests with two drafts each are padded to three.
OPTIONS = {"max_num_seqs": 3, "max_num_batched_tokens": 512}


def verified_in_a_graph():
    names = ("actual_seq_lengths", "actual_seq_qlen")
    replayed = (call.arguments for call in torch_npu.calls if call.operator.endswith(".out"))
    return any(list(arguments.get(name) or ())[:2] == [3, 6] for arguments in replayed for name in names)


@pytest.mark.parametrize(
    ("name", "method"),
    [("mistral", "ngram"), ("mistral", "eagle"), ("gpt_oss", "ngram"), ("gpt_oss", "eagle3")],
)
def test_windowed_decoders(name, method, tmp_path, monkeypatch):
    if name == "mistral":
        reference, dtype, close = tiny_models.mistral(tmp_path), "float16", CLOSE
    else:
        reference, dtype, close = models.gpt_oss(tmp_path, monkeypatch), "bfloat16", models.BFLOAT16_TOLERANCE
    drafter = NGRAM if method == "ngram" else getattr(models, method)(tmp_path / "drafter")
    options = OPTIONS | full_graphs(9) | {"speculative_config": dict(drafter), "dtype": dtype}
    with engine(tmp_path, "auto", **options) as llm:
        assert stays_stock(llm)
        torch_npu.calls.clear()
        with replaying(2):
            assert worst(generate(llm, PROMPTS, 4), reference) < close
        assert verified_in_a_graph()
        with uncorrected(llm):
            assert worst(generate(llm, EAGER, 1), reference) > 2 * close
        if (name, method) == ("mistral", "ngram"):
            # Two windows back, the model has forgotten. So it repeats its answer, and drafts are accepted:
            # without them, seven tokens would take six replays.
            (opening,) = (each["prompt_token_ids"] for each in token_prompts(60))
            answered = reference.generate(
                torch.tensor([opening]), max_new_tokens=7, min_new_tokens=7, do_sample=False
            )
            with replaying(2) as counts:
                outputs = generate(llm, [{"prompt_token_ids": answered[0].tolist() + opening}], 7)
            assert counts["replays"] <= 3 and worst(outputs, reference) < close


# vllm-ascend 0.23 cannot load a drafter beside Gemma 4.
@pytest.mark.parametrize(
    ("name", "method"), [("gemma3", "ngram"), ("gemma4", "ngram" if HAS_V1_RUNNER else "eagle3")]
)
def test_images(name, method, tmp_path, monkeypatch):
    model, options, requests = models.gemma(name, tmp_path, monkeypatch)
    drafter = NGRAM if method == "ngram" else getattr(models, method)(tmp_path / "drafter")
    if method == "ngram":
        requests = [
            prompt(f"{tiny_models.text(200)} {each['prompt']}", *seeds)
            for each, seeds in zip(requests, [(1, 2), (3,)], strict=True)
        ]
    options |= OPTIONS | full_graphs(9) | {"speculative_config": dict(drafter)}
    with engine(tmp_path, "auto", **options) as llm:
        assert stays_stock(llm)
        torch_npu.calls.clear()
        outputs = generate(llm, requests, 6)
    assert verified_in_a_graph()
    assert max(error(model, *each) for each in zip(requests, outputs, strict=True)) < CLOSE
    assert max(error(model, *each, spans=False) for each in zip(requests, outputs, strict=True)) > 2 * CLOSE


def test_a_replaced_model_leaves_its_drafter_with_stock(tmp_path, monkeypatch):
    """In float16, stock's operator takes no sinks."""
    reference, drafter = models.gpt_oss(tmp_path, monkeypatch), models.eagle(tmp_path / "drafter")
    with engine(tmp_path, "auto", speculative_config=drafter, **OPTIONS) as llm:
        assert backends(llm) == ["NpuAscendImpl", "NpuAscendImpl", release.IMPL]
        assert worst(generate(llm, token_prompts(5, 40), 4), reference) < 2 * CLOSE


def test_a_chunk_of_an_image_that_is_as_long_as_a_draft_replays_no_graph(tmp_path, monkeypatch):
    allow_float16(monkeypatch)
    model = tiny_models.gemma3(tmp_path)
    request = prompt(f"{tiny_models.text(113)} <start_of_image>", 3)
    drafter = NGRAM | {"num_speculative_tokens": 4}
    with engine(tmp_path, "auto", speculative_config=drafter, **OPTIONS, **full_graphs(5)) as llm:
        generate(llm, [request], 1)
        with replaying(0) as counts:
            (output,) = generate(llm, [request], 1)
        # After a hit of one block come the image's last three tokens, its end marker and a newline.
        assert (output.num_cached_tokens, len(output.prompt_token_ids)) == (128, 133)
        assert counts["replays"] == 0 and error(model, request, output) < CLOSE
        if HAS_V1_RUNNER:  # which by itself would replay one
            monkeypatch.setattr(ascend_v1_spans, "prefills_span", lambda *arguments: False)
            with replaying(1):
                generate(llm, [request], 1)

"""DeepSeek V4 and V4.1 in the real engine, with their attention on our kernel."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.engines import engine, generate, generation_error, token_prompts

pytest.importorskip("vllm")

from vllm import SamplingParams

from tests.support.deepseek_v4 import checkpoints, surroundings
from tests.support.deepseek_v4.reference import V41Reference
from vllm_attn_plugin.checks.route_table import Verdict
from vllm_attn_plugin.cli.verify import model_check
from vllm_attn_plugin.engine.probe.layer_probe import probe_model
from vllm_attn_plugin.engine.report.routes import worker_report


def test_the_cpu_platform_refuses_v4(tmp_path):
    checkpoints.v4(tmp_path)
    with pytest.raises(NotImplementedError, match="lacks the hyper-connections"), engine(tmp_path):
        pass


def test_v4_is_checked_probed_and_right(tmp_path, monkeypatch):
    surroundings.for_v4(monkeypatch)
    model = checkpoints.v4(tmp_path)
    options = {
        "block_size": 256,
        "max_num_batched_tokens": 48,
        "max_num_seqs": 4,
        "skip_tokenizer_init": True,
        "prefix_cache_retention_interval": 256,
    }
    with engine(tmp_path, **options) as llm:
        short, middle, long = token_prompts(5, 126, 300)
        hit = {"prompt_token_ids": long["prompt_token_ids"][:259] + middle["prompt_token_ids"]}
        outputs = generate(llm, [short, middle, long], 6) + generate(llm, [hit, short], 6)
        (report,), blocks = llm.collective_rpc(worker_report), model_check.compare(llm, (), []).blocks
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 256, 0]
    assert (report.unchecked_reason, report.coverage.unread) == (None, ())
    assert [route.verdict for route in report.routes] == [Verdict.PASSED] * 4
    assert [block.ok for block in blocks] == [True] * 4, blocks
    right, wrong = (
        max(generation_error(output, each, use_cache=False) for output in outputs)
        for each in (model, checkpoints.v4(None, sliding_window=129))
    )
    assert right < 1e-3 < wrong / 4


@pytest.fixture(scope="class")
def v41(tmp_path_factory):
    reference = V41Reference(*checkpoints.v41(folder := tmp_path_factory.mktemp("v41")))
    options = {"block_size": 128, "max_model_len": 2048, "kv_cache_memory_bytes": 2**28, "max_num_seqs": 4}
    # By default, later layers run on a prompt's last 128 tokens alone.
    options |= {"swa_bounded_replay": False, "prefix_cache_retention_interval": 1024}
    with pytest.MonkeyPatch.context() as patch:
        surroundings.for_v41(patch)
        with engine(folder, max_num_batched_tokens=47, limit_mm_per_prompt={"image": 1}, **options) as llm:
            yield llm, reference


def largest_gap(output, reference, image=None):
    answer = output.outputs[0]
    ids = torch.tensor([*output.prompt_token_ids, *answer.token_ids[:-1]])
    steps = [*(output.prompt_logprobs or [])[1:], *answer.logprobs]
    expected = reference.logits(ids, image)[-len(steps) :].log_softmax(-1)
    rows = zip(expected, steps, strict=True)
    return max(abs(row[token] - entry.logprob) for row, step in rows for token, entry in step.items())


class TestV41:
    def test_the_probe_shows_the_keys_of_a_row_in_an_image(self, v41):
        (probed,), (report,) = v41[0].collective_rpc(probe_model), v41[0].collective_rpc(worker_report)
        assert {(each.verdict, each.text) for each in probed} == {
            (Verdict.PASSED, "row 1900, inside an image, saw keys 1773..1900")
        }
        assert "checked against its configuration" in str(report)
        assert report.coverage.unread == ()

    def test_the_probe_sees_a_window_of_129(self, v41, monkeypatch):
        layer = v41[0].llm_engine.vllm_config.compilation_config.static_forward_context
        monkeypatch.setattr(
            next(each for each in layer.values() if hasattr(each, "attn_sink")), "window_size", 129
        )
        first, *others = v41[0].collective_rpc(probe_model)[0]
        assert [each.verdict for each in (first, *others)] == [Verdict.FAILED] + [Verdict.PASSED] * 5
        assert "saw marked keys" in first.text

    def test_text_with_a_prefix_hit(self, v41):
        llm, reference = v41
        short, long = token_prompts(6, 1040)
        hit = {"prompt_token_ids": long["prompt_token_ids"][:1031] + short["prompt_token_ids"]}
        outputs = generate(llm, [short, long], 4) + generate(llm, [hit], 4)
        assert outputs[-1].num_cached_tokens == 1024
        assert max(largest_gap(output, reference) for output in outputs) < 1e-3

    def test_an_image_that_is_longer_than_the_window(self, v41, monkeypatch):
        (llm, reference), images = v41, []
        model = llm.apply_model(lambda model: model)[0]
        tower = model.embed_multimodal
        monkeypatch.setattr(
            model, "embed_multimodal", lambda **inputs: images.extend(tower(**inputs)) or images
        )
        picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 22, 3), dtype=np.uint8))
        prompt = {"prompt_token_ids": [*range(10, 30), checkpoints.IMAGE_TOKEN, *range(90, 98)]}
        greedy = SamplingParams(temperature=0, max_tokens=3, logprobs=4, prompt_logprobs=4, detokenize=False)
        (output,) = llm.generate([prompt | {"multi_modal_data": {"image": picture}}], greedy, use_tqdm=False)
        assert len(images[0]) > 128
        assert largest_gap(output, reference, images[0]) < 1e-3
        for wrong in ({"images_see_ahead": True}, {"window": 129}):
            assert largest_gap(output, replace(reference, **wrong), images[0]) > 0.05

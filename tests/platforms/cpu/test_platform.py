"""The CPU platform's own sampling, bookkeeping and linear layers, through the real engine."""

from collections import Counter

import pytest
import torch

from tests.support import tiny_models
from tests.support.engines import TOLERANCE, engine, token_prompts

vllm = pytest.importorskip("vllm")

(PROMPT,) = token_prompts(50)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    reference = tiny_models.mistral(folder := tmp_path_factory.mktemp("model"))
    with engine(folder, max_num_batched_tokens=32, max_model_len=64) as llm, torch.no_grad():
        yield llm, reference(torch.tensor([PROMPT["prompt_token_ids"]])).logits[0].log_softmax(-1)


def ask(llm, **options):
    (output,) = llm.generate(PROMPT, vllm.SamplingParams(**{"temperature": 0} | options), use_tqdm=False)
    return output


def tokens(llm, **options):
    return list(ask(llm, **options).outputs[0].token_ids)


def test_prompt_logprobs_across_chunks(model):
    llm, expected = model
    ids, steps = PROMPT["prompt_token_ids"][1:], ask(llm, prompt_logprobs=0).prompt_logprobs[1:]
    actual = [step[token].logprob for step, token in zip(steps, ids, strict=True)]
    assert actual == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=TOLERANCE["float32"])


def test_samples_follow_the_distribution_and_their_seeds(model):
    llm, expected = model
    many = {"temperature": 2.0, "n": 300, "seed": 1, "max_tokens": 1, "top_k": 3}
    counts = Counter(answer.token_ids[0] for answer in ask(llm, **many).outputs)
    best = expected[-1].topk(3)
    shares = [counts[token] / 300 for token in best.indices.tolist()]
    assert shares == pytest.approx((best.values / 2).softmax(0).tolist(), abs=0.08)
    first, again, other = (tokens(llm, temperature=2.0, seed=seed, max_tokens=8) for seed in (5, 5, 6))
    assert first == again != other


def test_allowed_tokens_bias_minimum_length_and_penalties(model):
    llm, _ = model
    assert set(tokens(llm, allowed_token_ids=[20, 21], max_tokens=4)) <= {20, 21}
    assert tokens(llm, logit_bias={30: 100}, max_tokens=3) == [30] * 3
    assert tokens(llm, logit_bias={30: 100}, stop_token_ids=[30], min_tokens=2, max_tokens=5)[2:] == [30]
    evenly = {"allowed_token_ids": [20, 21], "max_tokens": 14, "ignore_eos": True}
    assert tokens(llm, frequency_penalty=2, **evenly) != tokens(llm, **evenly)


def test_an_answer_can_fill_the_context(model):
    assert len(tokens(model[0], max_tokens=None, ignore_eos=True)) == 64 - 50


def test_any_part_of_a_weight_can_change_in_place(model):
    llm, expected = model
    best, worst = int(expected[-1].argmax()), int(expected[-1].argmin())
    (head,) = llm.apply_model(lambda network: network.lm_head.weight.data)
    assert tokens(llm, max_tokens=1) == [best]
    original = head[worst].clone()
    head[worst] = 2 * head[best]
    head[worst, worst % head.shape[1]] = original[worst % head.shape[1]]  # the diagonal stays
    try:
        assert tokens(llm, max_tokens=1) == [worst]
    finally:
        head[worst] = original


def test_sleep_is_refused_and_the_engine_goes_on(model):
    llm, expected = model
    with pytest.raises(NotImplementedError, match=r"cannot sleep .* wake_up\(\)"):
        llm.sleep()
    llm.wake_up()
    assert tokens(llm, max_tokens=1) == [expected[-1].argmax()]

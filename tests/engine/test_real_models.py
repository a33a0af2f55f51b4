"""Published checkpoints in the unmodified engine, against transformers in float32."""

import pytest
import torch
import transformers

from tests.support.engines import TOLERANCE, assert_generates_like, engine, generate, token_prompts
from tests.support.pooling import embedding_errors, mean_pooling

pytest.importorskip("vllm")

TEXTS = ["Attention decides which tokens each token may read.", "Cats sleep.", "A window slides along. " * 30]


def test_smollm2_with_chunked_prefill_prefix_caching_and_preemption():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts = token_prompts(60, 45, 30, 14, vocabulary=20_000)
    cramped = {
        "max_num_batched_tokens": 40,
        "max_model_len": 96,
        "num_gpu_blocks_override": 12,
        "block_size": 16,
    }
    with engine(name, enable_prefix_caching=True, disable_log_stats=False, **cramped) as llm:
        outputs = (
            generate(llm, prompts, max_tokens=20) + generate(llm, prompts[:1]) + generate(llm, prompts[:1])
        )
        (preemptions,) = (
            metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions"
        )
    assert preemptions > 0
    assert outputs[-1].num_cached_tokens == 48
    assert_generates_like(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), outputs
    )


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", {}),
        ("answerdotai/ModernBERT-base", {"architectures": ["ModernBertModel"]}),  # without its masked-LM head
    ],
)
def test_embeddings(name, overrides):
    reference = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    with engine(name, max_model_len=256, hf_overrides=overrides, **mean_pooling()) as llm:
        assert len(llm.get_tokenizer().encode(TEXTS[-1])) > 128  # ModernBERT's window, both sides together
        assert max(embedding_errors(llm, TEXTS, reference)) < TOLERANCE["float32"]


@torch.no_grad()
def test_reranker():
    from vllm import PoolingParams

    name, question = "cross-encoder/ms-marco-MiniLM-L6-v2", "What does attention do?"
    with engine(name, runner="pooling") as llm:
        outputs = llm.score(
            question, TEXTS, pooling_params=PoolingParams(use_activation=False), use_tqdm=False
        )
    pairs = transformers.AutoTokenizer.from_pretrained(name)(
        [question] * 3, TEXTS, padding=True, return_tensors="pt"
    )
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**pairs).logits[:, 0]
    assert [output.outputs.score for output in outputs] == pytest.approx(
        expected.tolist(), abs=TOLERANCE["float32"]
    )

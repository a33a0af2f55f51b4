"""Padding that a tokenizer marks changes no score or embedding."""

import pytest
import torch
import transformers

from tests.support import tiny_models
from tests.support.engines import engine
from tests.support.pooling import mean_pooling

pytest.importorskip("vllm")

PADDED = {"padding": "max_length", "max_length": 64}


def test_a_real_reranker_scores_a_padded_pair_as_transformers_does():
    from vllm import PoolingParams

    name, pair = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        ("How big is Berlin?", "Berlin has 3.5 million people."),
    )
    inputs = transformers.AutoTokenizer.from_pretrained(name)(*pair, return_tensors="pt", **PADDED)
    with torch.no_grad():
        expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits
    with engine(name) as llm:
        params = PoolingParams(use_activation=False)
        (output,) = llm.score(*pair, tokenization_kwargs=dict(PADDED), pooling_params=params, use_tqdm=False)
    assert output.outputs.score == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize("marked", [True, False])
def test_padding_is_seen_only_if_the_tokenizer_has_no_mask(tmp_path, marked):
    tiny_models.modernbert(tmp_path)
    names = ["input_ids", *["attention_mask"] * marked]
    transformers.AutoTokenizer.from_pretrained(tmp_path, model_input_names=names).save_pretrained(tmp_path)
    texts = [tiny_models.text(count) for count in (1, 9, 63)]
    with engine(tmp_path, **mean_pooling()) as llm:
        plain, padded = (
            torch.tensor(
                [each.outputs.embedding for each in llm.embed(texts, tokenization_kwargs=dict(options))]
            )
            for options in ({}, PADDED)
        )
    assert ((plain - padded).abs().amax(1) < 1e-5).tolist() == [marked] * 3

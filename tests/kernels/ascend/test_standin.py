"""The stand-in keeps the vendor's limits and traps. Otherwise passing on it would prove nothing."""

import pytest
import torch

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import Case, check
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL

pytestmark = pytest.mark.only_on("ascend")

MASK = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
QUERY, KEY = torch.zeros(2, 2, 16).half(), torch.zeros(5, 1, 16).half()
VALUE = torch.eye(5, 16).half()[:, None]  # so a row's output marks the keys that it saw
PAGES = torch.zeros(2, 128, 16).half()
SHARED = {"query": QUERY, "key": KEY, "value": VALUE, "input_layout": "TND"}
SHARED |= {"actual_seq_qlen": [2], "actual_seq_kvlen": [5], "sparse_mode": 3, "atten_mask": MASK}
PAGED = {"key": PAGES, "value": PAGES, "block_size": 128, "block_table": torch.zeros(1, 1, dtype=torch.int32)}


def infer(npu, **changes):
    heads = {"num_query_heads": 2, "num_key_value_heads": 1}
    return npu.npu_fused_infer_attention_score_v2(**SHARED | heads | changes)


def train(npu, **changes):
    return npu.npu_fusion_attention(**SHARED | {"head_num": 2} | changes)


def seen(result):
    return [row.nonzero().flatten().tolist() for row in result[0][:, 0]]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [[0, 1, 2, 3], [0, 1, 2, 3, 4]]),
        ({"sparse_mode": 2}, [[0], [0, 1]]),
        ({"sparse_mode": 4, "pre_tokens": 1, "next_tokens": 1}, [[2, 3, 4], [3, 4]]),
        ({"pre_tokens": 0}, [[0, 1, 2, 3], [0, 1, 2, 3, 4]]),
        ({"sparse_mode": 0, "atten_mask": None, "pre_tokens": 0, "next_tokens": 0}, [[0, 1, 2, 3, 4]] * 2),
    ],
    ids=["bottom right", "top left", "band", "mode 3 ignores a window", "so does no mask"],
)
def test_modes(npu, changes, expected):
    assert seen(infer(npu, **changes)) == expected


def test_an_inverted_mask_is_accepted_and_wrong(npu):
    assert seen(infer(npu, atten_mask=~MASK)) != seen(infer(npu))


def test_the_training_operator_silently_ignores_a_mode_without_a_mask(npu):
    assert seen(train(npu, atten_mask=None)) == [[0, 1, 2, 3, 4]] * 2


def test_the_scale_defaults_to_one(npu):
    scored = {"query": QUERY + 1, "key": VALUE.cumsum(0)}
    assert torch.equal(infer(npu, **scored)[0], infer(npu, **scored, softmax_scale=1.0)[0])
    assert not torch.equal(infer(npu, **scored)[0], infer(npu, **scored, softmax_scale=0.25)[0])


def test_a_row_without_keys_has_a_log_sum_exp_of_plus_infinity(npu):
    empty = {"actual_seq_kvlen": [0], "sparse_mode": 0, "atten_mask": None}
    out, log_sum_exp = infer(npu, **PAGED, **empty, return_softmax_lse=True)
    assert not out.any() and log_sum_exp.isposinf().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre_tockens": 1}, "pre_tockens"),  # the wheel's own schema rejects this one
        ({name: SHARED[name].float() for name in ("query", "key", "value")}, "float32"),
        ({name: SHARED[name][..., :8].contiguous() for name in ("query", "key", "value")}, "head size 8"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"actual_seq_qlen": [1]}, "must end at T"),
        ({"actual_seq_qlen": [1, 2], "actual_seq_kvlen": [3, 2]}, "cumulative"),
        ({"actual_seq_qlen": [2] * 4097, "actual_seq_kvlen": [5] * 4097}, "at most 4096"),
        ({"atten_mask": None}, "needs a mask"),
        ({"atten_mask": MASK[:2, :5]}, "2048 x 2048"),
        ({"sparse_mode": 77}, "sparse_mode 77"),
        ({"learnable_sink": torch.zeros(2).half()}, "bfloat16"),
        ({"pse_shift": torch.zeros(1)}, "pse_shift"),
        (PAGED | {"block_size": 64}, "block_size 64"),
        (PAGED | {"actual_seq_kvlen": [1]}, "no more queries than keys"),
        (PAGED | {"actual_seq_kvlen": [129]}, "too narrow"),
        (PAGED | {"block_table": torch.zeros(1, 1, dtype=torch.int64)}, "int32"),
        (PAGED | dict.fromkeys(("key", "value"), PAGES[:, :, None]), "a cache is"),
        (PAGED | dict.fromkeys(("key", "value"), PAGES.repeat(1, 1, 2)[..., :16]), "block axis only"),
    ],
)
def test_the_inference_operator_rejects(npu, changes, message):
    with pytest.raises(RuntimeError, match=message):
        infer(npu, **changes)


def test_the_training_operator_takes_fewer_sequences(npu):
    with pytest.raises(RuntimeError, match="at most 1024"):
        train(npu, actual_seq_qlen=[2] * 1025, actual_seq_kvlen=[5] * 1025)


def test_the_cache_write_defaults_to_a_layout_that_is_not_ours(npu):
    with pytest.raises(RuntimeError, match="PA_NZ"):
        npu.npu_scatter_pa_kv_cache(KEY, VALUE, PAGES[:, :, None], PAGES[:, :, None], torch.arange(5))


@pytest.mark.parametrize(
    "fault",
    ["window one key too wide", "ignored mask", "top-left alignment", "inverted polarity", "dropped sinks"],
)
def test_conformance_notices_an_operator_that_breaks_its_contract(npu, monkeypatch, fault):
    case = Case("faults", (Visibility(20, 60, window=5),), sinks=True)
    assert check(case, KERNEL, torch.float16, torch.device("cpu")) is None
    for function, replacement in npu.faults.FAULTS[fault].items():
        monkeypatch.setattr(npu.behaviour, function, replacement)
    assert check(case, KERNEL, torch.float16, torch.device("cpu")) is not None

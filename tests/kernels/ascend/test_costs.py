"""What a layer costs, counted through the stand-in."""

from dataclasses import replace
from math import prod

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.lowering import lowered
from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import FINITE_POISON, Case, Inputs, mismatch
from vllm_attn_plugin.kernels.ascend import alibi, operators
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.device_batch import DeviceBatch

pytestmark = pytest.mark.only_on("ascend")

CPU = torch.device("cpu")
HOST_READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "to",
    "nonzero",
    "__bool__",
    "__int__",
    "__index__",
    "__float__",
}
SPANS = tuple((start, start + 6) for start in range(3, 290, 10))
LENGTHS = ((200, 200), (40, 300), (1, 129), (1, 1))  # a prefill, a chunk and two decodes


def batch(lengths=LENGTHS, **rule):
    return tuple(Visibility(*pair, **rule) for pair in lengths)


def mixed(**rule):
    return tuple(Visibility(*pair, causal=index % 2 == 0, **rule) for index, pair in enumerate(LENGTHS * 2))


def with_spans(**rule):
    return batch([(300, 300), (100, 300)], spans=SPANS, **rule) + batch(**rule)


CALLS = [
    (Case("causal", batch()), 1),
    (Case("window", batch(window=16)), 1),
    (Case("sinks", batch(window=16), sinks=True), 1),
    (Case("cross attention", batch([(3, 300), (9, 4)], causal=False)), 1),
    (Case("encoder", batch([(9, 9), (70, 70)], causal=False), layout="packed"), 1),
    (Case("windowed encoder", batch([(9, 9), (70, 70)], causal=False, window=8), layout="packed"), 1),
    (Case("spans", with_spans()), 2),
    (Case("spans within a window", with_spans(window=16)), 2),
    (Case("clamped spans", with_spans(window=4, clamp_spans=True)), 2),
    (Case("mixed flags", mixed()), 2),
    (Case("mixed flags and a window", mixed(window=16)), 2),
]


class Recorder(TorchFunctionMode):
    """The torch functions called, and the largest new tensor. It does not look inside the operators."""

    def __init__(self):
        super().__init__()
        self.names, self.most_elements = set(), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names.add(function.__name__)
        if torch.is_tensor(result) and not result._is_view() and not any(result is given for given in args):
            self.most_elements = max(self.most_elements, result.numel())
        return result


def run_layer(plan, inputs):
    operands = inputs.operands()
    with Recorder() as recorder:
        plan.run(operands)
    assert mismatch(operands.out, inputs.reference()) is None
    return recorder


def prepare(case, rules=None):
    inputs = Inputs.of(case, torch.float16, CPU, FINITE_POISON)
    return lowered(KERNEL, rules or HostBatch.of(case.batch), inputs), inputs


@pytest.mark.parametrize(("case", "calls"), CALLS, ids=[case.topic for case, _ in CALLS])
def test_a_layer_makes_its_few_calls_on_the_keys_in_place_and_reads_nothing_back(npu, case, calls):
    plan, inputs = prepare(case)
    recorder = run_layer(plan, inputs)
    assert [call.operator for call in npu.calls] == ["npu_fused_infer_attention_score_v2"] * calls
    for _, arguments in npu.calls:
        assert arguments["key"].address == inputs.key.data_ptr()
        assert arguments["value"].address == inputs.value.data_ptr()
    assert recorder.most_elements <= inputs.query.numel()
    assert not recorder.names & HOST_READS


def test_flags_on_the_device_are_read_by_the_plan_and_by_no_layer(npu):
    case = Case("mixed flags", mixed())
    on_device = DeviceBatch.of(HostBatch.of(case.batch), CPU)
    with Recorder() as lowering:
        KERNEL.lower(on_device, case.layer(torch.float16, CPU), torch.zeros(8, 3, dtype=torch.int32))
    assert "cpu" in lowering.names
    assert not run_layer(*prepare(case, on_device)).names & HOST_READS
    assert len(npu.calls) == 2


def test_every_call_shares_one_mask(npu):
    operators._compressed_mask.cache_clear()
    prepared = [prepare(case) for case, _ in CALLS]  # all alive, so that no two masks could share an address
    for plan, inputs in prepared:
        run_layer(plan, inputs)
    (mask,) = {arguments["atten_mask"] for _, arguments in npu.calls} - {None}
    assert (mask.shape, mask.dtype) == ((2048, 2048), torch.bool)


def as_vllm_ascend_lays_them(inputs):
    """Each block of keys is followed by its values."""
    key, value = torch.stack([inputs.key, inputs.value], 1).unbind(1)
    return replace(inputs, key=key, value=value)


@pytest.mark.parametrize(
    "arrange", [lambda inputs: inputs, as_vllm_ascend_lays_them], ids=["apart", "by block"]
)
@pytest.mark.parametrize(
    ("options", "operator"),
    [
        ({"head_size": 512}, "_npu_paged_attention"),
        ({"softcap": 2.0}, "flash_attention"),
        ({"alibi": True}, "npu_fused_infer_attention_score_v2"),
    ],
    ids=["large heads", "soft cap", "ALiBi"],
)
def test_decoding_and_drafts_are_one_call_that_copies_no_key(npu, arrange, options, operator):
    plan, inputs = prepare(Case("decode", batch([(1, 300), (4, 130), (1, 1)]), **options))
    inputs = arrange(inputs)
    assert run_layer(plan, inputs).most_elements < inputs.key[0].numel() * 2
    ((name, arguments),) = npu.calls
    assert name == operator
    assert (arguments.get("key") or arguments["key_cache"]).address == inputs.key.data_ptr()


def test_beside_a_prompt_with_large_heads_only_its_own_keys_are_copied(npu):
    run_layer(*prepare(Case("mixed", batch([(1, 300), (20, 40), (2, 200)]), head_size=512)))
    prompt, decoding = (arguments for _, arguments in npu.calls)
    assert (prompt["key"].shape[0], decoding["query"].shape[0]) == (40, 3)


def test_large_heads_are_copied_on_a_chip_without_the_paged_operator(npu, monkeypatch):
    monkeypatch.setattr(npu.npu, "DEVICE_NAME", "Ascend950DT")
    run_layer(*prepare(Case("decode", batch([(1, 300)]), head_size=512)))
    assert [call.operator for call in npu.calls] == ["npu_fusion_attention"]


def test_only_decoding_gives_flash_attn_npu_a_tiling(npu):
    for lengths in ([(1, 300), (16, 20)], [(1, 300), (17, 20)]):
        run_layer(*prepare(Case("capped", batch(lengths), softcap=2.0)))
    assert [arguments["tiling"] is not None for _, arguments in npu.calls] == [True, False]


@pytest.mark.parametrize("causal", [True, False])
def test_a_bias_stays_within_its_budget(npu, monkeypatch, causal):
    monkeypatch.setattr(alibi, "MAX_BIAS_ELEMENTS", 2**14)
    run_layer(*prepare(Case("long", batch([(200, 300), (16, 250), (3, 3)], causal=causal), alibi=True)))
    assert max(prod(arguments["pse_shift"].shape) for _, arguments in npu.calls) <= 2**14


def test_a_cache_that_the_operator_cannot_read_costs_a_copy_of_the_keys_in_use(npu):
    plan, inputs = prepare(Case("decode", batch([(1, 300)]), layout="interleaved"))
    assert run_layer(plan, inputs).most_elements == 300 * 2 * 64
    assert len(npu.calls) == 1

"""What a layer costs, counted through the stand-in."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.lowering import lowered
from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import FINITE_POISON, Case, Inputs, mismatch
from vllm_attn_plugin.kernels.ascend import operators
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


def test_a_cache_that_the_operator_cannot_read_costs_a_copy_of_the_keys_in_use(npu):
    plan, inputs = prepare(Case("decode", batch([(1, 300)]), layout="interleaved"))
    assert run_layer(plan, inputs).most_elements == 300 * 2 * 64
    assert len(npu.calls) == 1

"""From vllm-ascend's model states and allocator to the keys that a real layer's rows see."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch_npu
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention.rswa_attention import RSWAAttention
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.utils import AttentionGroup
from vllm_ascend.attention import utils
from vllm_ascend.attention.attention_v1 import AscendC8AttentionBackendImpl
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store import attention_fence
from vllm_ascend.worker.v2 import attn_utils, model_states
from vllm_ascend.worker.v2.input_batch import AscendInputBatch, AscendInputBuffers
from vllm_ascend.worker.v2.model_states.default import AscendModelState

import tests.platforms.ascend.on_runner.worker  # noqa: F401  # applies vllm-ascend's worker patches
from tests.support import checkpoints
from tests.support.layers import BLOCK, HEAD_SIZE, HEADS, RealLayer, common_metadata, configure, keys, plugin  # noqa: F401
from vllm_attn_plugin.engine.policy import host_policy
from vllm_attn_plugin.patching.wrapping import PatchError

# ruff: noqa: F811

CPU = torch.device("cpu")


class Worker:
    """One layer, its model state and its builder, made in the order in which the runner makes them."""

    def __init__(self, config, monkeypatch, make_state=None, **options):
        with monkeypatch.context() as patch:
            patch.setattr(AttentionGroup, "create_metadata_builders", lambda *arguments: None)
            self.real = RealLayer(config, **options)
        self.state = (make_state or model_runner.init_model_state)(config, torch.nn.Module(), None, CPU)
        self.real.group.create_metadata_builders(config, CPU)
        shape = self.real.layer.attn_backend.get_kv_cache_shape(8, BLOCK, HEADS, HEAD_SIZE)
        raw = torch.zeros(2 * np.prod(shape), dtype=torch.int8)
        self.real.layer.kv_cache = attn_utils._reshape_combined_attention_kv_cache(
            raw, shape, config.model_config.dtype, len(raw) // 8
        )

    def step(self, common, mode=CUDAGraphMode.NONE, **fields):
        count, starts = common.num_reqs, common.query_start_loc
        batch = AscendInputBatch.make_dummy(
            count, common.num_actual_tokens, AscendInputBuffers(count, 64, CPU)
        )
        lengths = {"seq_lens": common.seq_lens, "seq_lens_np": common.seq_lens.numpy()}
        lengths |= {"query_start_loc": starts, "query_start_loc_np": starts.numpy()}
        batch = replace(batch, **lengths | fields)
        cache = SimpleNamespace(kv_cache_groups=[None])
        tables, slots = (common.block_table_tensor,), common.slot_mapping[None]
        return self.state.prepare_attn(batch, mode, tables, slots, [[self.real.group]], cache)[self.real.name]

    def seen(self, common, **fields):
        return self.real.seen(common, self.step(common, **fields))


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setattr(attn_utils, "uses_turboquant_groups", lambda groups: False)
    monkeypatch.setattr("vllm_ascend.worker.v2.input_batch.update_cos_sin", lambda positions: None)
    return lambda config, **options: Worker(config, monkeypatch, **options)


@pytest.fixture
def gemma3(configure):
    return configure(checkpoints.GEMMA3, "ascend", dtype="bfloat16")


def attention_calls():
    return [call.arguments for call in torch_npu.calls if "attention" in call.operator]


def test_spans_follow_their_request_through_a_reordered_batch(worker, gemma3):
    worker = worker(gemma3)
    worker.state.mm_prefix_ranges["pictures"] = [(1, 3)]
    seen = worker.seen(common_metadata([5, 5], [5, 5]), req_ids=["words", "pictures"])
    assert seen[:5] == [keys(0, row) for row in range(5)]
    assert seen[5:] == [[0], keys(0, 3), keys(0, 3), keys(0, 3), keys(0, 4)]


def test_causal_flags_follow_their_request_to_its_slot(worker, configure, monkeypatch):
    monkeypatch.setattr(model_states, "is_950", lambda: True)
    config = configure(checkpoints.DIFFUSION_GEMMA, "ascend", max_num_seqs=3)
    config.model_config.try_get_generation_config = lambda: {"stability_threshold": 1}
    worker = worker(config, per_layer_sliding_window=2)
    assert type(worker.state).__name__ == "AscendDiffusionGemmaModelState"
    expected = {True: keys(2, 3), False: keys(2, 4)}
    for phases in ([True, True, False], [False, False, True]):
        worker.state.diffusion_states.is_encoder_phase[:] = torch.tensor(phases)
        torch_npu.calls.clear()
        seen = worker.seen(common_metadata([6, 6], [6, 6]), idx_mapping=torch.tensor([2, 0]))
        assert [seen[3], seen[6 + 3]] == [expected[phases[2]], expected[phases[0]]]
        assert len(attention_calls()) == 2


def test_rswa_gets_its_prompt_lengths(worker, configure):
    worker = worker(configure(checkpoints.UNLIMITED_OCR), layer_class=RSWAAttention, rswa_window=3)
    common, prompt_lens = common_metadata([10], [10]), torch.tensor([4], dtype=torch.int32)
    assert worker.seen(common, prompt_lens=prompt_lens, is_dummy=False)[9] == keys(0, 3) + keys(7, 9)
    assert worker.seen(common, is_dummy=True)[9] == keys(0, 9)


def test_a_runner_that_bypasses_the_bridge_is_refused_only_for_models_that_need_it(worker, gemma3, configure):
    with pytest.raises(RuntimeError, match=r"cannot get this model's image spans.*Install vllm-ascend 0\.35"):
        worker(gemma3, make_state=AscendModelState)
    windowed = worker(
        configure(checkpoints.MISTRAL, "ascend"), make_state=AscendModelState, per_layer_sliding_window=4
    )
    assert windowed.seen(common_metadata([6], [6]))[5] == keys(2, 5)


def test_a_state_that_keeps_no_spans_is_refused(worker, gemma3, monkeypatch):
    class Forgetful(AscendModelState):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            del self.mm_prefix_ranges

    monkeypatch.setattr(model_states, "_resolve_ascend_model_state_cls", lambda *arguments: Forgetful)
    with pytest.raises(PatchError, match=r"Forgetful\.mm_prefix_ranges"):
        worker(gemma3)


def test_metadata_built_behind_the_bridges_back_is_an_error(worker, gemma3):
    with pytest.raises(RuntimeError, match="outside its model state"):
        worker(gemma3).real.seen(common_metadata([5], [5]))


def test_the_allocators_cache_is_used_in_place_and_the_self_check_has_its_strides(worker, configure):
    config = configure(checkpoints.MISTRAL, "ascend")
    worker = worker(config)
    cache = worker.real.layer.kv_cache
    torch_npu.calls.clear()
    worker.seen(common_metadata([5, 3], [5, 3]))
    write, read = (call.arguments for call in torch_npu.calls)
    addresses = [each.data_ptr() for each in cache]
    assert [write["key_cache"].address, write["value_cache"].address] == addresses
    assert [read["key"].address, read["value"].address] == addresses
    scratch = host_policy().scratch_cache(config, worker.real.layer.impl.route.shape, 8)
    layouts = [
        [(each.shape, each.stride(), each.storage_offset()) for each in pair] for pair in (scratch, cache)
    ]
    assert layouts[0] == layouts[1]


def test_a_step_needs_no_lengths_from_the_device(worker, configure):
    worker, common = worker(configure(checkpoints.MISTRAL, "ascend")), common_metadata([2, 3], [2, 3])
    unreadable = {name: getattr(common, name).to("meta") for name in ("seq_lens", "query_start_loc")}
    assert worker.seen(common, **unreadable) == [[0], [0, 1], [0], [0, 1], [0, 1, 2]]


@pytest.mark.parametrize(("query_lens", "counts"), [([5, 3], (8, 2, 0)), ([1, 1, 4], (6, 1, 2))])
def test_a_step_has_the_counts_that_vllm_ascend_reads(worker, configure, query_lens, counts):
    step = worker(configure(checkpoints.MISTRAL, "ascend")).step(common_metadata(query_lens, query_lens))
    assert (step.num_actual_tokens, step.num_prefills, step.num_decodes) == counts


def test_padding_and_its_dummy_request_reach_no_operator(worker, configure):
    worker = worker(configure(checkpoints.MISTRAL, "ascend"))
    common = common_metadata([3, 2], [3, 2])
    common.slot_mapping = torch.cat([common.slot_mapping, torch.full([3], -1)])
    padded_rows = replace(common, slot_mapping=common.slot_mapping.clamp(min=0))  # for `seen` to make values
    starts = torch.tensor([0, 3, 5, 8], dtype=torch.int32)  # the last request has no keys and no blocks
    padded = {"query_start_loc": starts, "query_start_loc_np": starts.numpy(), "num_reqs_after_padding": 3}
    torch_npu.calls.clear()
    step = worker.step(common, CUDAGraphMode.FULL, num_tokens_after_padding=8, **padded)
    seen = worker.real.seen(padded_rows, step)
    assert seen == [[0], [0, 1], [0, 1, 2], [0], [0, 1], [], [], []]
    write, read = (call.arguments for call in torch_npu.calls)
    assert (write["slot_mapping"].shape, read["actual_seq_qlen"]) == ((5,), [3, 5])


def test_layerwise_connectors_hear_between_the_write_and_the_attention(worker, configure, monkeypatch):
    config, heard = configure(checkpoints.MISTRAL, "ascend"), []
    config.kv_transfer_config = SimpleNamespace(is_kv_transfer_instance=True)
    worker = worker(config)

    def hear(*arguments):
        heard.append([call.operator for call in torch_npu.calls])

    for name in ("has_kv_transfer_group", "is_v1_kv_transfer_group"):
        monkeypatch.setattr(utils, name, lambda: True)
    monkeypatch.setattr(utils, "get_kv_transfer_group", lambda: SimpleNamespace(on_kv_cache_written=hear))
    monkeypatch.setattr(attention_fence, "_attention_load_gate", None)
    attention_fence.reset_attention_load_gate().on_attention_enter = hear
    torch_npu.calls.clear()
    worker.seen(common_metadata([5], [5]))
    assert heard == [["npu_scatter_pa_kv_cache"]] * 2


def test_a_checkpoint_that_swaps_the_impl_is_refused(worker, configure):
    config = configure(checkpoints.MISTRAL, "ascend")
    real = worker(config).real
    real.layer.impl.__class__ = AscendC8AttentionBackendImpl  # as its C8 quantisation method does
    with pytest.raises(NotImplementedError, match="quantises its KV cache"):
        real.group.create_metadata_builders(config, CPU)

"""DeepSeek's images, from a request to the window that vllm-ascend's real builders hand their operators."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.multimodal.inputs import PlaceholderRange
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.utils import AttentionGroup
from vllm_ascend.attention import dsa_v1, dsa_v41
from vllm_ascend.core.kv_cache_interface import AscendSlidingWindowMLASpec
from vllm_ascend.device import device_config
from vllm_ascend.worker.v2 import attn_utils
from vllm_ascend.worker.v2.input_batch import AscendInputBatch, AscendInputBuffers

import tests.platforms.ascend.on_runner.worker  # noqa: F401  # applies vllm-ascend's worker patches
from tests.support.layers import building, common_metadata, configure, keys, plugin, unpatch  # noqa: F401
from vllm_attn_plugin import settings

# ruff: noqa: F811

CPU, LAYER = torch.device("cpu"), "layers.0.attn.swa_cache"
WINDOW, BLOCK = 128, 32
# Its first two tokens are padding, so the span is 11 to 208: longer than the window.
IMAGE = PlaceholderRange(offset=9, length=200)
TEXT = {"num_hidden_layers": 2, "compress_ratios": [0, 4], "sliding_window": WINDOW, "head_dim": 512}
TEXT |= {"num_attention_heads": 64, "index_topk": 512, "qk_rope_head_dim": 64, "hidden_size": 128}
V4 = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", **TEXT}
V4 |= {"vision_n_layers": 1, "vision_max_n_token": 384}
V41 = {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41"}
V41 |= {"text_config": TEXT | {"compress_ratios": [0, 2]}, "vision_config": {"num_hidden_layers": 1}}


@pytest.fixture
def build(monkeypatch):
    """One step of a text request and one with `IMAGE`. Only native operators and rotary tables are faked."""
    for name in ("npu_sparse_attn_sharedkv", "npu_sparse_attn_sharedkv_metadata"):
        plan = torch.zeros(dsa_v1.SAS_METADATA_BUFFER_SIZE)
        monkeypatch.setattr(torch.ops._C_ascend, name, lambda plan=plan, **_: plan, raising=False)
    for module in (dsa_v1, dsa_v41):
        monkeypatch.setattr(module, "get_cos_and_sin_dsa", lambda *args, **kwargs: (None, None))
    monkeypatch.setattr(dsa_v1, "get_tensor_model_parallel_world_size", lambda: 1)
    monkeypatch.setattr(dsa_v1.AscendDSAMetadataBuilder, "_init_hadamard", lambda *arguments: None)
    monkeypatch.setattr(attn_utils, "uses_turboquant_groups", lambda groups: False)
    monkeypatch.setattr("vllm_ascend.worker.v2.input_batch.update_cos_sin", lambda positions: None)

    def step(config, backend, rows, key_len):
        shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 512, "dtype": torch.bfloat16}
        group = AttentionGroup(
            backend, [LAYER], AscendSlidingWindowMLASpec(**shape, sliding_window=WINDOW), 0
        )
        with building(config):
            state = model_runner.init_model_state(config, torch.nn.Module(), None, CPU)
            group.create_metadata_builders(config, CPU)
        for index, images in enumerate(([], [SimpleNamespace(modality="image", mm_position=IMAGE)])):
            state.add_request(index, SimpleNamespace(req_id=str(index), mm_features=images))
        common = common_metadata([20, rows], [20, key_len], BLOCK)
        starts = common.query_start_loc
        batch = replace(
            AscendInputBatch.make_dummy(2, 20 + rows, AscendInputBuffers(2, 512, CPU)),
            req_ids=["0", "1"],
            num_scheduled_tokens=starts.diff().numpy(),
            query_start_loc=starts,
            query_start_loc_np=starts.numpy(),
            seq_lens=common.seq_lens,
            seq_lens_np=common.seq_lens.numpy(),
            seq_lens_cpu_upper_bound=common.seq_lens,
        )
        tables, cache = (common.block_table_tensor,), SimpleNamespace(kv_cache_groups=[None])
        steps = state.prepare_attn(
            batch, CUDAGraphMode.NONE, tables, common.slot_mapping[None], [[group]], cache
        )
        return steps[LAYER], int(common.block_table_tensor[1, 0]) * BLOCK

    return step


@pytest.fixture
def v4(configure, monkeypatch):
    monkeypatch.setenv(settings.SKIP_VARIABLE, "deepseek_v4_images_compressed")
    config = configure(V4, dtype="bfloat16")
    noted_by_its_model = {"mm_prefix_clamp_sliding_window": True, "mm_prefix_span_leading_pad_modulus": 4}
    config.model_config.hf_config.update(noted_by_its_model)
    return config


def test_v4s_image_tokens_see_their_window_and_their_whole_image(build, v4):
    step, first_slot = build(v4, dsa_v1.AscendDSASWABackend, 220, 220)
    seen = [(row[row >= 0] - first_slot).tolist() for row in step.req_metadata.vision_swa_indices[20:, 0]]
    expected = {10: (0, 10), 11: (0, 208), 208: (11, 208), 209: (82, 209)}
    assert {row: seen[row] for row in expected} == {row: keys(*ends) for row, ends in expected.items()}


def test_stock_alone_gives_v4s_images_the_causal_window(build, v4, monkeypatch):
    unpatch(monkeypatch, dsa_v1.AscendDSAMetadataBuilder, "build")
    step = build(v4, dsa_v1.AscendDSASWABackend, 220, 220)[0].req_metadata
    assert (step.vision_swa_indices, step.ori_win_left, step.ori_win_right) == (None, WINDOW - 1, 0)


@pytest.mark.parametrize(("rows", "key_len"), [(9, 9), (30, 239)], ids=["before", "after"])
def test_a_step_outside_the_image_keeps_the_plain_window(build, v4, rows, key_len):
    assert build(v4, dsa_v1.AscendDSASWABackend, rows, key_len)[0].req_metadata.vision_swa_indices is None


def test_v41s_images_stay_causal(build, configure):
    config = configure(V41, dtype="bfloat16")
    config.model_config.hf_config.is_mm_prefix_lm = True  # as its model's constructor does
    step, _ = build(config, dsa_v41.DeepseekV41SWABackend, 220, 220)
    assert step.ori_sparse_indices is None
    assert (step.ori_mask_mode, step.ori_win_left, step.ori_win_right) == (4, WINDOW - 1, 0)


def test_the_layers_whose_kernel_discards_spans_are_refused(configure):
    with pytest.raises(NotImplementedError, match=r"compress by 4.*SKIP=deepseek_v4_images_compressed"):
        configure(V4, dtype="bfloat16")
    configure(V4, dtype="bfloat16", limit_mm_per_prompt={"image": 0})


def test_a_cache_whose_adapter_drops_spans_is_refused(configure, monkeypatch):
    monkeypatch.setattr(device_config, "is_950", lambda: True)
    configure(V4, dtype="bfloat16")
    with pytest.raises(NotImplementedError, match="With kv_cache_dtype=fp8, an image's tokens"):
        configure(V4, dtype="bfloat16", kv_cache_dtype="fp8")

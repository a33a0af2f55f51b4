"""The engine's real config, builder and index kernels, the last under Triton's interpreter."""

from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from tests.support.layers import common_metadata, keys, pristine, unpatch
from vllm_attn_plugin.checks.latent_check import LatentCheck
from vllm_attn_plugin.kernels.latent import in_torch
from vllm_attn_plugin.kernels.latent.call import LatentCall, Listed
from vllm_attn_plugin.kernels.latent.formats import write_vectors
from vllm_attn_plugin.visibility.latent import LatentRule

WINDOW, BLOCK, IMAGE = 128, 32, (1900, 3947)
SWA = "vllm.v1.attention.backends.mla.sparse_swa"


@pytest.fixture(scope="module")
def kernels():
    """Without a GPU, vLLM builds its kernels on a placeholder for Triton. These copies have the real one."""
    import triton

    real = {name: import_module(name) for name in (SWA, "vllm.models.deepseek_v41.common.ops.cache_utils")}
    if find_spec(request_rows := "vllm.v1.attention.ops.metadata"):
        real[request_rows] = import_module(request_rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.triton_utils.triton", triton)
        patch.setattr("vllm.triton_utils.tl", triton.language)
        copies = [pristine(name) for name in real]
    with pytest.MonkeyPatch.context() as patch:
        for module, copy in zip(real.values(), copies, strict=True):
            for name in vars(copy):
                if name.lower().endswith("_kernel"):
                    patch.setattr(module, name, getattr(copy, name))
        yield copies[1]


def v41_config(ratio=0):
    from vllm.transformers_utils.configs.deepseek_v41 import DeepseekV41Config

    text = {"sliding_window": WINDOW, "compress_ratios": [ratio]}
    return DeepseekV41Config(text, {"num_hidden_layers": 1, "max_image_tokens": 2048})


def v4_config():
    own = find_spec(name := "vllm.transformers_utils.configs.deepseek_v4")
    config_class = import_module(name if own else "transformers").DeepseekV4Config
    return config_class(sliding_window=WINDOW, vision_n_layers=1, vision_max_n_token=2048)


def has_prefix(config):
    from vllm.transformers_utils import model_arch_config_convertor as convertors

    own = convertors.MODEL_ARCH_CONFIG_CONVERTORS.get(
        config.model_type, convertors.ModelArchConfigConvertorBase
    )
    return own(config, config).is_mm_prefix_lm()


def build(config, query_len, key_len, image=IMAGE):
    from vllm.config import ParallelConfig
    from vllm.models.deepseek_v41.sparse_mla import DeepseekV41SparseSWAMetadataBuilder
    from vllm.v1 import kv_cache_interface as specs

    engine = SimpleNamespace(
        model_config=SimpleNamespace(hf_config=config, max_model_len=4096),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=query_len, max_num_seqs=1),
        parallel_config=ParallelConfig(),
        speculative_config=None,
    )
    spec = specs.MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=512, dtype=torch.bfloat16)
    v41 = config.model_type == "deepseek_v41"
    builder = (
        DeepseekV41SparseSWAMetadataBuilder if v41 else import_module(SWA).DeepseekSparseSWAMetadataBuilder
    )
    common = common_metadata([query_len], [key_len], BLOCK, mm_req_doc_ranges={0: [image]})
    return builder(spec, ["layer"], engine, torch.device("cpu")).build(0, common)


def window_of(metadata, row):
    return (metadata.prefill_swa_indices[row, 0, : metadata.prefill_swa_lens[row]] - BLOCK).tolist()


def test_the_config_declares_no_prefix_and_keeps_its_image_size():
    config = v41_config()
    assert not has_prefix(config)
    assert not getattr(config, "mm_prefix_clamp_sliding_window", False)
    assert config.vision_max_n_token == 2048


@pytest.mark.parametrize("ratio", [0, 1, 2])
@pytest.mark.parametrize(
    ("query_len", "key_len", "image", "gathered"),
    [(100, 4000, IMAGE, 227), (140, 140, (4, 137), 140)],
    ids=["continuation", "full"],
)
def test_every_position_sees_the_causal_window(kernels, ratio, query_len, key_len, image, gathered):
    metadata = build(v41_config(ratio), query_len, key_len, image)
    positions = range(key_len - query_len, key_len)
    windows = [keys(max(0, position - 127), position) for position in positions]
    assert metadata.prefill_gather_lens.tolist() == [gathered]
    assert metadata.prefill_swa_indices.shape[-1] == WINDOW
    assert metadata.prefill_left_visible is metadata.prefill_right_visible is None
    assert [window_of(metadata, row) for row in range(query_len)] == windows

    # The layer's own kernel indexes a workspace: the compressed keys, then the gathered ones.
    chosen, compressed = (2, key_len // ratio) if ratio else (0, 0)
    indices, lengths = kernels.combine_topk_swa_indices(
        torch.zeros(query_len, 2, dtype=torch.int32),
        metadata.query_start_loc,
        metadata.seq_lens,
        metadata.prefill_gather_lens,
        *(WINDOW, ratio, chosen, compressed + gathered, compressed),
    )
    in_workspace = [row[:length] - compressed for row, length in zip(indices, lengths, strict=True)]
    assert [(row[row >= 0] + key_len - gathered).tolist() for row in in_workspace] == windows


def test_the_first_token_of_an_image_sees_nothing_of_the_rest(kernels):
    assert window_of(build(v41_config(), 4, 1904), 0) == keys(1773, 1900)


def test_v4_keeps_its_widened_visibility(kernels):
    assert has_prefix(v4_config())
    assert window_of(build(v4_config(), 4, 3948), 0) == keys(*IMAGE)


@pytest.fixture
def faulty_engine():
    from vllm_attn_plugin.engine.patches.fixes.deepseek_v41_images import PATCH

    if not PATCH.is_active():
        assert not hasattr(type(v41_config()).__init__, "_vllm_attn_plugin_wrappers")
        pytest.skip("this engine has the fix")


def test_without_the_patch_images_widen_the_window(kernels, faulty_engine, monkeypatch):
    unpatch(monkeypatch, import_module(SWA).DeepseekSparseSWAMetadataBuilder, "__init__")
    assert window_of(build(v41_config(), 4, 3948), 0) == keys(*IMAGE)
    unpatch(monkeypatch, type(v41_config()), "__init__")
    assert has_prefix(v41_config())


def wrong_keys_of_row_1900():
    """Attend over the lists of vLLM's own builder, and read out what the first row of an image saw."""
    metadata, check = build(v41_config(), 5, 1905, (1900, 1904)), LatentCheck(LatentRule(), WINDOW, 0.05, 512)
    row, cache = check.row(1900), torch.zeros(62, BLOCK, 512)
    write_vectors(cache, BLOCK + torch.tensor(row.tokens), row.marks(512)[0])
    source = Listed(cache, metadata.prefill_swa_indices[:1, 0], metadata.prefill_swa_lens[:1])
    return check.wrong(
        row, lambda query: in_torch.attend(LatentCall(query[None], (source,), 0.05, 512))[0], 2
    )


def test_by_the_keys_seen_the_rule_holds(kernels):
    assert wrong_keys_of_row_1900() is None


def test_by_the_keys_seen_stock_is_wrong(kernels, faulty_engine, monkeypatch):
    unpatch(monkeypatch, import_module(SWA).DeepseekSparseSWAMetadataBuilder, "__init__")
    assert wrong_keys_of_row_1900() == (
        "row 1900 saw marked keys 1773..1904; the model asks for marked keys 1773..1900"
    )


def test_the_layer_leaves_no_room_for_an_image(faulty_engine):
    def width(module):
        class Layer(module.DeepseekV4Attention):
            def __setattr__(self, name, value):
                super().__setattr__(name, value)
                if name == "max_image_tokens":
                    raise InterruptedError(self.max_image_tokens)  # what follows needs a GPU

        Layer.__abstractmethods__ = frozenset()
        config = v41_config()
        sizes = "hidden_size num_attention_heads q_lora_rank o_lora_rank head_dim qk_rope_head_dim o_groups"
        config.update(dict.fromkeys(sizes.split(), 64))
        engine = SimpleNamespace(
            model_config=SimpleNamespace(hf_config=config), quant_config=None, cache_config=None
        )
        with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError) as stop:
            patch.setattr(module, "get_tensor_model_parallel_world_size", lambda: 1)
            Layer(engine, "layers.0.attn")
        return stop.value.args[0]

    name = "vllm.models.deepseek_v41.attention"
    assert (width(import_module(name)), width(pristine(name))) == (0, 2048)

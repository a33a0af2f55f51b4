"""What a layer may be built with, and what it may be handed."""

import pytest
import torch

from tests.support import checkpoints
from tests.support.layers import BLOCK, HEAD_SIZE, HEADS, RealLayer, common_metadata, keys
from vllm_attn_plugin import Visibility, settings
from vllm_attn_plugin.checks.case import mismatch
from vllm_attn_plugin.visibility.reference import reference_attention


@pytest.fixture(autouse=True)
def no_self_check(monkeypatch):
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")  # under Triton's interpreter it is slow


def forward(layer, common, query, key, value):
    from vllm.forward_context import set_forward_context

    step = layer.group.get_metadata_builder().build(0, common)
    with set_forward_context(
        {layer.name: step}, layer.config, slot_mapping={layer.name: common.slot_mapping}
    ):
        return layer.layer(query, key, value)


def random_rows(count):
    return torch.randn(3, count, HEADS * HEAD_SIZE, generator=torch.Generator().manual_seed(0)).half()


def test_a_sharing_layer_reads_its_targets_cache_and_never_writes_it(kernel, configure):
    config = configure(checkpoints.QWEN2, kernel)
    owner = RealLayer(config)
    sharer = RealLayer(config, kv_sharing_target_layer_name=owner.name)
    sharer.layer.kv_cache = owner.layer.kv_cache
    common, (query, key, value) = common_metadata([5], [5]), random_rows(5)
    expected, cache = forward(owner, common, query, key, value), owner.layer.kv_cache.clone()
    assert torch.equal(forward(sharer, common, query, key * torch.nan, value * torch.nan), expected)
    # vLLM's layer skips the write itself. Under vllm-ascend, the impl has to.
    junk = torch.full((5, HEADS, HEAD_SIZE), torch.nan).half()
    sharer.layer.impl.do_kv_cache_update(sharer.layer, junk, junk, sharer.layer.kv_cache, common.slot_mapping)
    assert torch.equal(owner.layer.kv_cache, cache)


def test_padding_rows_and_requests_change_nothing(kernel, configure):
    layer, rows = RealLayer(configure(checkpoints.QWEN2, kernel)), random_rows(4)
    layer.layer.kv_cache.fill_(7)
    expected = forward(layer, common_metadata([1, 1], [4, 5]), *rows[:, :2])
    cache = layer.layer.kv_cache.clone()
    padded = common_metadata([1, 1, 0, 0], [4, 5, 0, 0])
    padded.slot_mapping = torch.cat([padded.slot_mapping, torch.tensor([-1, -1])])
    rows[:, 2:] = torch.nan
    out = forward(layer, padded, *rows)
    assert torch.equal(out[:2], expected)
    assert out[2:].isfinite().all()
    assert torch.equal(layer.layer.kv_cache, cache)


def test_layers_of_one_kind_share_a_steps_plan(configure, monkeypatch):
    from vllm_attn_plugin.kernels.torch.kernel import KERNEL

    config, common = configure(checkpoints.QWEN2), common_metadata([5], [5])
    layers = [RealLayer(config), RealLayer(config), RealLayer(config, per_layer_sliding_window=2)]
    step, lowered, lower = layers[0].group.get_metadata_builder().build(0, common), [], KERNEL.lower
    monkeypatch.setattr(type(KERNEL), "lower", lambda _, *arguments: lowered.append(1) or lower(*arguments))
    assert [layer.seen(common, step)[4] for layer in layers] == [keys(0, 4), keys(0, 4), keys(3, 4)]
    assert len(lowered) == 2


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"sinks": torch.zeros(HEADS + 1)}, "sinks of shape"),
        ({"per_layer_sliding_window": -1}, "window of -1"),
        ({"use_alibi_sqrt": True}, "use_alibi_sqrt"),
        ({"attn_type": "encoder_decoder", "per_layer_sliding_window": 4}, "window on cross attention"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_at_start_up(configure, options, named):
    with pytest.raises((NotImplementedError, ValueError), match=named):
        RealLayer(configure(checkpoints.QWEN2), **options)


def test_the_self_check_leaves_the_real_cache_alone_and_follows_its_layout(configure, monkeypatch):
    from vllm_attn_plugin.kernels.torch.kernel import KERNEL

    config, written = configure(checkpoints.QWEN2), []
    config.cache_config.kv_cache_layout = "LBHNC"
    layer = RealLayer(config)
    monkeypatch.delenv(settings.SELF_CHECK_VARIABLE)
    write = KERNEL.write_cache
    monkeypatch.setattr(
        type(KERNEL), "write_cache", lambda _, given: written.append(given.key_cache) or write(given)
    )
    layer.group.create_metadata_builders(config, torch.device("cpu"))
    assert {cache.stride()[1:3] for cache in written} == {(2 * HEAD_SIZE, BLOCK * 2 * HEAD_SIZE)}
    assert not layer.layer.kv_cache.any()


def test_rswa_can_be_captured_on_a_dummy_batch_without_prompt_lengths(configure):
    builder = RealLayer(configure(checkpoints.UNLIMITED_OCR)).group.get_metadata_builder()
    captured = builder.build_for_cudagraph_capture(common_metadata([1], [1]))
    builder.build(0, common_metadata([1], [9], rswa_prefix_lens=torch.tensor([4], dtype=torch.int32)))
    assert captured.batch.prefix.tolist() == [4]


def test_graph_support_follows_the_kernel_that_really_runs(configure):
    from vllm.config import CUDAGraphMode

    def builder(*arguments, **options):
        return RealLayer(configure(*arguments, **options)).group.get_metadata_builder()

    def support(builder):
        return builder.get_cudagraph_support(builder.vllm_config, builder.kv_cache_spec).name

    plain = builder(checkpoints.QWEN2, "triton")
    assert support(plain) == "UNIFORM_BATCH"
    plain.vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    assert support(plain) == "ALWAYS"
    assert plain.build_for_cudagraph_capture(common_metadata([2, 2], [2, 2])).batch.query_lens_vary
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}
    spans = builder(checkpoints.GEMMA3, "triton", speculative_config=drafts)
    spans.vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    for is_v2, wanted in ((True, "UNIFORM_BATCH"), (False, "UNIFORM_SINGLE_TOKEN_DECODE")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(spans.vllm_config), "use_v2_model_runner", is_v2, raising=False)
            assert support(spans) == wanted
    eager = builder(checkpoints.QWEN2, "torch")
    assert support(eager) == "NEVER"
    eager.vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    with pytest.raises(RuntimeError, match="cannot be captured"):
        eager.build_for_cudagraph_capture(common_metadata([1], [1]))


def test_values_may_have_another_head_size_than_keys(kernel, configure):
    layer = RealLayer(configure(checkpoints.QWEN2, kernel), head_size_v=32)
    layer.layer.kv_cache = layer.layer.kv_cache[..., : HEAD_SIZE + 32]
    query, key, value = random_rows(5).unflatten(2, (HEADS, -1))
    value = value[..., :32].contiguous()
    forward(layer, common_metadata([3], [3]), query[:3], key[:3], value[:3])
    out = forward(layer, common_metadata([2], [5]), query[3:], key[3:], value[3:])
    expected = reference_attention(query, key, value, [Visibility(5, 5)])[3:]
    assert mismatch(out.unflatten(1, (HEADS, 32)), expected) is None


def test_one_engines_fault_does_not_reach_another(configure, monkeypatch):
    from vllm_attn_plugin.kernels.torch.kernel import TorchKernel
    from vllm_attn_plugin.kernels.triton.kernel import TritonKernel

    monkeypatch.delenv(settings.SELF_CHECK_VARIABLE)
    monkeypatch.setattr(TritonKernel, "write_cache", TorchKernel.write_cache)
    monkeypatch.setattr(TritonKernel, "lower", lambda *arguments: 1 / 0)
    config = configure(checkpoints.QWEN2, "triton")
    first = RealLayer(config).layer.impl.route
    assert (first.asked.name, first.kernel.name) == ("triton", "torch")
    assert "ZeroDivisionError" in first.reason

    monkeypatch.setattr(TritonKernel, "lower", TorchKernel.lower)
    assert RealLayer(configure(checkpoints.QWEN2, "triton")).layer.impl.route.kernel.name == "triton"
    assert RealLayer(config).layer.impl.route.kernel.name == "torch"

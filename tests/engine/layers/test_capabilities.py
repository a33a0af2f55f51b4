"""Each claim of our vLLM backends, proved through vLLM's own layer; and the walk's own proofs."""

from functools import partial
from typing import get_args

import pytest
import torch

from tests.support import checkpoints
from tests.support.capabilities import capabilities, prove, walk
from tests.support.layers import BLOCK, HEADS, as_given, building, common_metadata
from vllm_attn_plugin import Visibility, settings
from vllm_attn_plugin.kernels.route import FallbackError
from vllm_attn_plugin.visibility.reference import reference_attention

SCALE, LENGTH = 0.125, 12
FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@pytest.fixture(autouse=True)
def no_self_check(monkeypatch):
    """It would replace a kernel that ignored a feature, and so hide the false claim."""
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")


class Probe:
    """A layer of the backend, with random inputs for one sequence."""

    def __init__(self, config, head_size=64, length=LENGTH, block=BLOCK, order=(0, 2, 1, 3), **options):
        """`order` lists the cache's axes, `[blocks, heads, block, 2 * head_size]`, from the outermost."""
        from vllm.model_executor.layers.attention import Attention
        from vllm.v1.kv_cache_interface import AttentionSpec

        self.config, self.block, self.length = config, block, length
        self.name = f"layers.{len(config.compilation_config.static_forward_context)}.attn"
        with building(config), as_given():
            self.layer = Attention(HEADS, head_size, SCALE, prefix=self.name, **options)
            stored = self.layer.kv_cache_torch_dtype
            spec = AttentionSpec(block_size=block, num_kv_heads=HEADS, head_size=head_size, dtype=stored)
            builder = self.layer.attn_backend.get_builder_cls()
            self.builder = builder(spec, [self.name], config, torch.device("cpu"))
        self.value_size = self.layer.head_size_v
        shape = (2 + length // block, HEADS, block, head_size + self.value_size)
        self.layer.kv_cache = torch.empty_permuted(shape, order, dtype=stored).zero_()
        generator = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(3, length, HEADS, head_size, generator=generator).to(
            config.model_config.dtype
        )

    def run(self, start=0, end=None, step=None, **fields):
        """Rows `[start, end)`, which see earlier ones only through the cache."""
        from vllm.forward_context import set_forward_context

        end = end or self.length
        common = common_metadata([end - start], [end], self.block, **fields)
        step = step or self.builder.build(0, common)
        with set_forward_context(
            {self.name: step}, self.config, slot_mapping={self.name: common.slot_mapping}
        ):
            return self.layer(*(each.flatten(1) for each in self.rows(start, end))).unflatten(1, (HEADS, -1))

    def rows(self, start, end=None):
        query, key, value = self.inputs[:, start:end]
        return query, key, value[..., : self.value_size].contiguous()

    def reference(self, start=0, sinks=None, **rule):
        inputs = self.rows(start)
        rule = Visibility(self.length - start, self.length - start, **rule)
        return reference_attention(*inputs, [rule], scale=SCALE, sinks=sinks)

    def continues_from_its_cache(self):
        start = self.length - 3
        self.run(0, start)
        prove(self.run(start), self.reference()[start:], self.reference(start))


class Proofs:
    """Each method proves the capability that it is named after."""

    def __init__(self, configure):
        self._configure = partial(configure, dtype="float16")
        self._plain = self._configure(checkpoints.QWEN2)

    def _cached(self, **options):
        Probe(self._plain, **options).continues_from_its_cache()

    def supports_dtype(self, dtype):
        probe = Probe(self._configure(checkpoints.QWEN2, dtype=dtype))
        assert probe.run().dtype == dtype
        probe.continues_from_its_cache()

    def supports_kv_cache_dtype(self, name):
        from vllm.config import CacheConfig

        config = self._configure(checkpoints.QWEN2, dtype=name) if name == "bfloat16" else self._plain
        probe = Probe(config, cache_config=CacheConfig(cache_dtype=name))
        if name not in FP8:
            return probe.continues_from_its_cache()
        # Values of 4.2 round to 4 in either format, and so show that the cache holds fp8.
        probe.inputs[2] = 4.2 * probe.inputs[2].sign()
        exact = probe.reference()
        stored = probe.inputs.to(FP8[name]).to(probe.inputs.dtype)
        result = probe.run()
        probe.inputs[1:] = stored[1:]
        return prove(result, probe.reference(), exact)

    def supports_head_size(self, size, value_size=None):
        try:
            self._cached(head_size=size, head_size_v=value_size)
        except FallbackError:  # a vendor may have the size for encoders alone
            self.supports_attn_type("encoder_only", head_size=size)

    supports_head_size_v = supports_head_size

    def supports_block_size(self, size):
        from vllm.config import CacheConfig

        cache = self._plain.cache_config
        self._plain.cache_config = CacheConfig(block_size=size)
        self._cached(block=size, length=size + 2)
        self._plain.cache_config = cache

    def supported_kv_cache_layouts(self):
        for order in ((0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)):  # any
            self._cached(order=order, length=BLOCK + 2)

    def supports_kv_connector(self):
        """A connector moves nothing but the cache, so that must be all of a layer's state."""
        sender, receiver = Probe(self._plain), Probe(self._plain)
        sender.run(0, 9)
        receiver.layer.kv_cache.copy_(sender.layer.kv_cache)
        prove(receiver.run(9), sender.reference()[9:], sender.reference(9))

    def forward_includes_kv_cache_update(self):
        """vLLM's layer then leaves the write to the forward."""
        self._cached()

    def supports_attn_type(self, kind, **options):
        probe = Probe(self._plain, attn_type=kind, **options)
        causal = kind == "decoder"
        prove(probe.run(), probe.reference(causal=causal), probe.reference(causal=not causal))

    def supports_non_causal(self):
        probe = Probe(self._plain)
        prove(probe.run(causal=False), probe.reference(causal=False), probe.reference())

    def supports_sliding_window(self):
        probe = Probe(self._plain, per_layer_sliding_window=4)
        prove(probe.run(), probe.reference(window=4), probe.reference())

    def supports_sink(self):
        sinks = torch.tensor([1.0, 3.0], dtype=torch.float16)
        probe = Probe(self._plain, sinks=sinks)
        prove(probe.run(), probe.reference(sinks=sinks), probe.reference())

    def supports_mm_prefix(self):
        probe = Probe(self._configure(checkpoints.GEMMA4))
        prove(probe.run(mm_req_doc_ranges={0: [(3, 5)]}), probe.reference(spans=[(3, 6)]), probe.reference())

    def supports_rswa(self):
        probe = Probe(self._configure(checkpoints.UNLIMITED_OCR))
        result = probe.run(rswa_prefix_lens=torch.tensor([4], dtype=torch.int32))
        for ignoring in (probe.reference(), probe.reference(window=3)):
            prove(result, probe.reference(window=3, prefix=4), ignoring)

    def get_cudagraph_support(self, config, spec):
        """A replay builds no metadata: the captured step must follow the runner's buffers."""
        from vllm.v1.attention.backend import AttentionCGSupport

        probe = Probe(config)
        if probe.builder.get_cudagraph_support(config, spec) is AttentionCGSupport.NEVER:
            return
        probe.run(0, LENGTH - 1)
        captured = common_metadata([1], [1])
        step = probe.builder.build_for_cudagraph_capture(captured)
        probe.run(0, 1, step)
        captured.seq_lens.fill_(LENGTH)
        prove(probe.run(LENGTH - 1, step=step), probe.reference()[-1:], probe.inputs[2, :1].double())

    def supports_draft_decode_metadata_update(self):
        """A drafter builds one step, and then only advances its lengths."""
        probe = Probe(self._plain)
        probe.run(0, LENGTH - 1)
        common = common_metadata([1], [1])
        step = probe.builder.build(0, common)
        probe.run(0, 1, step)
        common.seq_lens.fill_(LENGTH)
        probe.builder.update_draft_decode_metadata(step)
        prove(probe.run(LENGTH - 1, step=step), probe.reference()[-1:], probe.inputs[2, :1].double())

    def by_name(self):
        proofs = {name: getattr(self, name) for name in dir(self) if name[0] != "_"}
        # These restrict nothing, or are the tables behind a `supports_` method, which vLLM asks instead.
        restated = [
            *("supported_dtypes", "supported_kv_cache_dtypes", "get_supported_head_sizes"),
            *("get_supported_kernel_block_sizes", "get_supported_kernel_block_sizes_for_layers"),
            *("supports_compute_capability", "supports_combination"),
            *("supports_dense_mha_prefill", "lse_base_on_e"),  # read only with MLA and context parallelism
        ]
        return proofs | dict.fromkeys(restated, lambda *arguments: self._cached())


def arguments(config):
    from vllm.config.cache import CacheDType
    from vllm.platforms.interface import DeviceCapability

    def each(*values):
        return [(value,) for value in values]

    capability = DeviceCapability(0, 0)
    return {
        "supports_dtype": each(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        "supports_kv_cache_dtype": each(*get_args(CacheDType)),
        "supports_head_size": each(64, 72, 100, 256, 512, 1024),
        "supports_head_size_v": [(128, 64), (128, 128), (192, 128)],
        "supports_block_size": each(8, 16, 48, 128, 256),
        "supports_attn_type": each("decoder", "encoder", "encoder_only", "encoder_decoder"),
        "supports_compute_capability": each(capability),
        "supports_combination": [(64, torch.float16, "auto", BLOCK, False, False, False, False, capability)],
        "get_supported_kernel_block_sizes_for_layers": [(None, [])],
        "get_cudagraph_support": [(config, None)],
        "fused_output_quant_supported": each(None),
        "use_cascade_attention": [(None,) * 9],
    }


def walk_backend(configure, backend):
    from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder

    config, proofs = configure(checkpoints.QWEN2, dtype="float16"), Proofs(configure).by_name()
    probe = Probe(config)
    assert probe.layer.attn_backend is backend
    check = partial(walk, proofs=proofs, arguments=arguments(config))
    check(probe.layer.impl, AttentionImpl)
    check(probe.builder, AttentionMetadataBuilder)
    return check(backend, AttentionBackend)


@pytest.mark.parametrize("strict", ["0", "1"], ids=["with fallbacks", "strict"])
def test_every_claim_is_proved(kernel, configure, monkeypatch, strict):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    monkeypatch.setenv(settings.BACKEND_VARIABLE, kernel)
    monkeypatch.setenv(settings.STRICT_VARIABLE, strict)
    monkeypatch.setenv(settings.SKIP_VARIABLE, "unchecked")  # as R-SWA is
    backend = AttentionBackendEnum[f"PLUGIN_{kernel.upper()}"].get_class()
    assert {"supports_mm_prefix", "supports_non_causal"} <= walk_backend(configure, backend)


@pytest.mark.only_on("ascend")
def test_every_claim_is_proved_as_adapted_to_vllm_ascend(configure, monkeypatch):
    from vllm_attn_plugin.engine.backend.builder import PluginMetadataBuilder
    from vllm_attn_plugin.platforms.ascend.backend import NpuAscendBackend as backend

    # Its builder reads vllm-ascend's runner, so the plain one stands in, and must make the same claims.
    # Its claim about graphs is proved on that runner, in `on_runner/test_graphs.py`.
    own_claims = vars(backend.builder_class).keys() & capabilities(backend.builder_class)
    assert own_claims == {"get_cudagraph_support"}
    monkeypatch.setattr(backend, "builder_class", PluginMetadataBuilder)
    monkeypatch.setattr(
        "vllm_attn_plugin.engine.policy.Policy.backend_class", f"{backend.__module__}.Npu{{}}Backend"
    )
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "ascend")
    assert "forward_includes_kv_cache_update" in walk_backend(configure, backend)


def test_the_walk_covers_every_backend_that_we_register():
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    ours = {name for name in AttentionBackendEnum.__members__ if name.startswith("PLUGIN_")}
    assert ours == {"PLUGIN_TORCH", "PLUGIN_TRITON", "PLUGIN_ASCEND", "PLUGIN_XPU"}


@pytest.mark.parametrize(
    ("member", "value", "message"),
    [
        ("forward_includes_kv_cache_update", classmethod(lambda cls: False), "always true"),
        ("forward_includes_kv_cache_update", property(lambda self: False), "always true"),
        ("supports_sink", False, "shadows a method"),
        (
            "supports_batch_invariance",
            classmethod(lambda cls: True),
            "no proof for supports_batch_invariance",
        ),
        ("supports_something_new", True, "no proof for supports_something_new"),
    ],
)
def test_the_walk_catches_a_misdeclared_or_unproved_capability(member, value, message):
    from vllm.v1.attention.backend import AttentionBackend

    from vllm_attn_plugin.engine.backend.classes import TorchBackend

    liar = type("Liar", (TorchBackend,), {member: value})
    proofs = dict.fromkeys(Proofs(lambda checkpoint, dtype: None).by_name(), lambda *arguments: None)
    with pytest.raises(AssertionError, match=message):
        walk(liar, AttentionBackend, proofs, arguments(None))


def test_the_walk_catches_a_claim_that_the_forward_ignores(configure, monkeypatch):
    from vllm.v1.attention.backend import AttentionBackend

    from vllm_attn_plugin.engine.backend import step
    from vllm_attn_plugin.engine.backend.classes import TorchBackend

    monkeypatch.setattr(step, "_spans", lambda *arguments: None)
    real = Proofs(configure).by_name()
    proofs = dict.fromkeys(real, lambda *arguments: None) | {"supports_mm_prefix": real["supports_mm_prefix"]}
    with pytest.raises(AssertionError, match=r"supports_mm_prefix\(\) is claimed, but its proof fails"):
        walk(TorchBackend, AttentionBackend, proofs, arguments(None))

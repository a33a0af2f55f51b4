"""What vllm-ascend does without the plugin, and what the plugin has done to its layers."""

import inspect
from contextlib import contextmanager

import pytest

from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.platforms.ascend import release


@contextmanager
def uncorrected(llm):
    """Eager steps run vllm-ascend's own methods. A graph keeps what it captured."""
    from vllm_ascend.attention.attention_v1 import AscendAttentionBackendImpl as Impl

    with pytest.MonkeyPatch.context() as patch:
        for name in (release.DECODER_METHOD, release.ENCODER_METHOD):
            patch.setattr(Impl, name, inspect.unwrap(getattr(Impl, name)))
        llm.reset_prefix_cache()
        yield
    llm.reset_prefix_cache()


def backends(llm):
    """The name of each dense layer's impl, in the order of their construction."""
    config = llm.llm_engine.vllm_config
    layers = config.compilation_config.static_forward_context
    return [type(layers[name].impl).__name__ for name in state_of(config).layers]


def stays_stock(llm):
    return set(backends(llm)) == {release.IMPL}

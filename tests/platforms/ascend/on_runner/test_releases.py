"""A release that has fixed a fault is left alone, and one that we cannot read loses the layer."""

import inspect
import sys
from types import ModuleType

import pytest

from tests.platforms.ascend.on_runner.test_selection import WINDOWED
from tests.support import checkpoints
from tests.support.layers import configure, plugin, selected_again  # noqa: F401
from vllm_attn_plugin.platforms.ascend import release
from vllm_attn_plugin.platforms.ascend.patches import ascend_causal_window, ascend_encoder_window

# ruff: noqa: F811

FIXED_DECODER = {
    "pre_tokens = self.sliding_window or SWA_INT_MAX": "pre_tokens = (self.sliding_window or 2**31) - 1",
    "pre_tokens=self.sliding_window,": "pre_tokens=self.sliding_window - 1,",
}
FIXED_SINKS = {"pre_tokens=self.sliding_window if": "pre_tokens=self.sliding_window - 1 if"}
REACH = "self.sliding_window - 1"
BAND = f"atten_mask=query, sparse_mode=4, pre_tockens={REACH}, next_tockens={REACH}"
FIXED_ENCODER = {"head_num=self.num_heads,": f"head_num=self.num_heads, {BAND},"}
RENAMED = {name: f"{name}_2" for name in (release.DECODER_METHOD, release.ENCODER_METHOD)}


@pytest.fixture
def install(monkeypatch):
    """Puts an edited copy of vllm-ascend's attention in its place, as another release would."""
    import vllm_ascend.ops  # noqa: F401  # its attention cannot be the first to be imported
    from vllm_ascend.attention import attention_v1

    def edited(changes):
        source = inspect.getsource(attention_v1).replace("@register_backend", "# ")
        for old, new in changes.items():
            source = source.replace(old, new)
        module = ModuleType(release.ATTENTION_MODULE)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(module))
        return module

    return edited


@pytest.mark.parametrize(
    ("changes", "taken_by", "is_mended"),
    [
        ({}, None, True),
        (FIXED_DECODER | FIXED_SINKS | FIXED_ENCODER, None, False),
        (RENAMED, "ascend", False),
    ],
    ids=["as released", "fixed", "rewritten"],
)
@pytest.mark.parametrize(
    ("model", "patch"),
    [(WINDOWED, ascend_causal_window.PATCH), (checkpoints.MODERNBERT, ascend_encoder_window.PATCH)],
    ids=["decoder", "encoder"],
)
def test_a_window_is_mended_only_where_the_fault_is_found(
    configure, install, model, patch, changes, taken_by, is_mended
):
    config = configure(model)
    assert patch.needed(install(changes)) == is_mended
    windowed = max(selected_again(config), key=lambda each: len(each.stock_faults))
    assert (windowed.kernel, windowed.mends) == (taken_by, (patch.name,) * is_mended)


def test_a_release_that_fixed_only_one_path_is_not_mended_twice(configure, install):
    config = configure(WINDOWED)
    assert not ascend_causal_window.PATCH.needed(install(FIXED_DECODER))
    assert selected_again(config)[0].kernel == "ascend"

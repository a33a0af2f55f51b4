"""vllm-ascend's own backend gives a causal window the number of keys that the model asks for."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap
from vllm_attn_plugin.platforms.ascend import release, stock

_REACH = "_vllm_attn_plugin_reach"


def _init(
    init: Callable[..., None],
    impl: Any,
    num_heads: int,
    head_size: int,
    scale: float,
    num_kv_heads: int,
    alibi_slopes: Any,
    sliding_window: int | None,
    *args: Any,
    **kwargs: Any,
) -> None:
    init(impl, num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window, *args, **kwargs)
    # Use the constructor's argument, not the impl's attribute, which a later release may have lowered by
    # itself.
    setattr(impl, _REACH, sliding_window and sliding_window - 1)


def _attend(
    attend: Callable[..., Any],
    impl: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `attend` with a window of W - 1. A graph's capture passes through here, so replays keep it."""
    window, reach = impl.sliding_window, getattr(impl, _REACH, None)
    # vllm-ascend's bidirectional and diffusion paths subtract the 1 themselves.
    if reach and attn_metadata.causal and getattr(attn_metadata, "diffusion_causal", None) is None:
        impl.sliding_window = reach
    try:
        return attend(impl, query, key, value, attn_metadata, *args, **kwargs)
    finally:
        impl.sliding_window = window


def _edit(module: ModuleType) -> None:
    impl = member(module, release.IMPL)
    wrap(impl, "__init__", _init, ["alibi_slopes", "sliding_window"])
    wrap(impl, release.DECODER_METHOD, _attend, ["attn_metadata"])


PATCH = Patch(
    stock.CAUSAL_WINDOW,
    purpose="A causal window of W keys shows W keys on vllm-ascend's own backend",
    reason="vllm-ascend passes W as the reach of a band that includes both its ends, so each row sees one "
    "key too many, which may lie in a block that was freed",
    scope="Causal windows, drafters' too, where the installed vllm-ascend has the fault",
    exit="Once vllm-ascend passes W - 1",
    edits={release.ATTENTION_MODULE: _edit},
    needed=lambda module: bool(release.widens_causal_windows()),
)

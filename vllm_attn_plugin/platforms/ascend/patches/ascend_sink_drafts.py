"""vllm-ascend's layers with sinks can verify drafts."""

from collections.abc import Callable
from copy import copy
from types import ModuleType
from typing import Any

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap
from vllm_attn_plugin.platforms.ascend import release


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
    """Relabel a decoding step that has drafts as `ChunkedPrefill`. That changes only the lengths passed."""
    state = attn_metadata.attn_state
    if (
        impl.sinks is not None
        and getattr(state, "name", None) == "DecodeOnly"
        and (attn_metadata.max_query_len or 0) > 1
    ):
        attn_metadata = copy(attn_metadata)
        attn_metadata.attn_state = type(state).ChunkedPrefill
    return attend(impl, query, key, value, attn_metadata, *args, **kwargs)


def _edit(module: ModuleType) -> None:
    wrap(member(module, release.IMPL), release.DECODER_METHOD, _attend, ["attn_metadata"])


PATCH = Patch(
    "ascend_sink_drafts",
    purpose="gpt-oss starts with speculation and full graphs on vllm-ascend's own backend",
    reason="With sinks, vllm-ascend gives each request one row in any step that is labelled as decoding. The "
    "warm-up before a capture has that label and several rows, so the lengths fall short of the query",
    scope="Layers with sinks, under speculation",
    exit="Once vllm-ascend's path for sinks passes the step's own lengths",
    edits={release.ATTENTION_MODULE: _edit},
    needed=release.has_decoder_method,
)

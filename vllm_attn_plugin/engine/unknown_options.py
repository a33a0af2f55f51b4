"""Refuses a layer option or metadata field that we do not know, if it is set, rather than drop it."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.refusals import refusal, refuse

REFUSAL = "unknown_option"
# The parameters of `Attention.__init__`, in vLLM 0.23 to 0.36. It hands any other argument to the impl.
_LAYER_OPTIONS = frozenset(
    """num_heads head_size scale num_kv_heads alibi_slopes use_alibi_sqrt cache_config quant_config
    logits_soft_cap per_layer_sliding_window prefix attn_type kv_sharing_target_layer_name
    mm_prefix_clamp_sliding_window use_mm_prefix attn_backend head_size_v query_pre_quantized""".split()  # noqa: SIM905
)
# The fields of `CommonAttentionMetadata`. We read each, or it changes no dense layer's result.
STEP_FIELDS = frozenset(
    """query_start_loc query_start_loc_cpu seq_lens num_reqs num_actual_tokens max_query_len max_seq_len
    block_table_tensor slot_mapping causal logits_indices_padded num_logits_indices max_logits_per_req
    encoder_seq_lens encoder_seq_lens_cpu dcp_local_seq_lens dcp_local_seq_lens_cpu
    dcp_local_seq_lens_cpu_upper_bound positions is_prefilling seq_lens_cpu_upper_bound req_idx
    mm_req_doc_ranges rswa_prefix_lens replayssm_decode_base_cpu mamba_prefill_checkpoints""".split()  # noqa: SIM905
)


def refuse_layer_options(construct: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Refuse a layer on one of our backends if its constructor got an option that we do not know."""
    parameters = inspect.signature(construct).parameters
    defaults = {
        name: parameters[name].default for name in arguments.keys() & parameters.keys() - _LAYER_OPTIONS
    }
    refuse(_problems("layer option", arguments, defaults))


def refuse_fields(metadata: Any, known: frozenset[str]) -> None:
    """Refuse a step's metadata, which is a dataclass, if a field outside `known` is set."""
    if defaults := other_fields(metadata.__class__, known):
        refuse(_problems("metadata field", {name: getattr(metadata, name) for name in defaults}, defaults))


@cache
def other_fields(kind: Any, known: frozenset[str]) -> dict[str, Any]:
    """A dataclass's fields outside `known`, with their defaults. Private ones are caches, and left out."""
    others = (each for each in dataclasses.fields(kind) if each.name not in known and each.name[0] != "_")
    return {
        each.name: each.default_factory() if callable(each.default_factory) else each.default
        for each in others
    }


def is_set(value: Any, default: Any) -> bool:
    """Whether `value` differs from its default. Any tensor does, as comparing would wait for the device."""
    is_plain = isinstance(value, bool | int | float | str | tuple | list | dict)
    return value is not None and value is not default and not (is_plain and value == default)


def _problems(what: str, given: dict[str, Any], defaults: dict[str, Any]) -> Iterator[Exception]:
    for name, default in sorted(defaults.items()):
        if is_set(given.get(name), default):
            problem = NotImplementedError(
                f"vllm-attn-plugin cannot honour the {what} {name}, which it does not know. Upgrade the "
                f"plugin, or set {settings.BACKEND_VARIABLE}=off to use the engine's own backend."
            )
            yield refusal(REFUSAL, problem)

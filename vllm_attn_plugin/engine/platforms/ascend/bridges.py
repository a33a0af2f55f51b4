"""What vllm-ascend's runner knows about a step, but leaves out of the metadata that it hands a builder.

Its model states still keep image spans and DiffusionGemma's phases, and its batch R-SWA's prompt lengths.
While one prepares a step, we hold those here for our builders, as the fields that vLLM would have filled.
"""

from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

from vllm.config import ModelConfig

from vllm_attn_plugin.engine.platforms.ascend.stock import ACCEPT_STOCK
from vllm_attn_plugin.patches.importing import when_imported
from vllm_attn_plugin.patches.wrapping import member, wrap

_STATES, _MAKE_STATE = "vllm_ascend.worker.v2.model_states", "init_asecnd_model_state"  # sic
_ATTACHED = "_vllm_attn_plugin_bridged"  # on a model's configuration

_fields: ContextVar[dict[str, Any]] = ContextVar("bridged_fields")


class _Bridge(NamedTuple):
    cargo: str
    needed: Callable[[ModelConfig], bool]
    source: str  # what the model state must have
    field: str  # of `CommonAttentionMetadata`
    read: Callable[[Any, Any], Any]  # from the source and the input batch


_BRIDGES = (
    _Bridge(
        "image spans",
        lambda model: model.is_mm_prefix_lm and not model.is_diffusion,
        "mm_prefix_ranges",
        "mm_req_doc_ranges",
        lambda spans, batch: spans and {row: spans.get(name, []) for row, name in enumerate(batch.req_ids)},
    ),
    _Bridge(
        "per-sequence causal flags",
        lambda model: model.is_diffusion,
        "diffusion_states",
        "causal",
        lambda states, batch: states.is_encoder_phase[batch.idx_mapping[: batch.num_reqs]],
    ),
    _Bridge(
        "prompt lengths",
        lambda model: model.rswa_window is not None,
        "model_config",
        "rswa_prefix_lens",
        lambda _, batch: batch.seq_lens if batch.is_dummy else batch.prompt_lens,  # a dummy one has none
    ),
)


def attach() -> None:
    when_imported(_STATES, _edit)


def require(model: ModelConfig) -> None:
    """Refuse a model whose bridges have not attached: it would be wrong, and nothing would say so."""
    if (needed := _needed(model)) and not getattr(model, _ATTACHED, False):
        cargo = " and ".join(bridge.cargo for bridge in needed)
        raise RuntimeError(
            f"vllm-attn-plugin cannot get this model's {cargo} from vllm-ascend, whose runner does not call "
            f"{_STATES}.{_MAKE_STATE}. Install vllm-ascend 0.35, or {ACCEPT_STOCK}."
        )


def fields(model: ModelConfig) -> dict[str, Any]:
    """For the step that is being prepared."""
    if not _needed(model):
        return {}
    if (found := _fields.get(None)) is None:
        raise RuntimeError("vllm-ascend built attention metadata outside its model state's prepare_attn.")
    return found


def _needed(model: ModelConfig) -> list[_Bridge]:
    return [bridge for bridge in _BRIDGES if bridge.needed(model)]


def _edit(states: ModuleType) -> None:
    if hasattr(states, _MAKE_STATE):  # otherwise `require` refuses the models that need it, and no others
        wrap(states, _MAKE_STATE, _make_state)


def _make_state(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from vllm_attn_plugin.engine.impl import PluginImpl

    state = make(*args, **kwargs)
    layers = state.vllm_config.compilation_config.static_forward_context.values()
    is_ours = any(isinstance(getattr(layer, "impl", None), PluginImpl) for layer in layers)
    if is_ours and (needed := _needed(state.model_config)):
        for bridge in needed:
            member(state, bridge.source)
        wrap(type(state), "prepare_attn", _prepare, ["input_batch"])
        setattr(state.model_config, _ATTACHED, True)
    return state


def _prepare(
    prepare_attn: Callable[..., Any], state: Any, input_batch: Any, *args: Any, **kwargs: Any
) -> Any:
    needed = _needed(state.model_config)
    token = _fields.set({each.field: each.read(getattr(state, each.source), input_batch) for each in needed})
    try:
        return prepare_attn(state, input_batch, *args, **kwargs)
    finally:
        _fields.reset(token)

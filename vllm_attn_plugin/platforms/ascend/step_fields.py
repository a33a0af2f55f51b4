"""What vllm-ascend's runner knows about a step, but leaves out of the metadata that it hands a builder.

The runner's model states still keep image spans and DiffusionGemma's phases, and its input batch keeps
R-SWA's prompt lengths. While a model state prepares a step, we hold those here for our builders, as the
fields that vLLM would have filled.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from vllm.config import ModelConfig, VllmConfig

from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.platforms.ascend.stock import ACCEPT_STOCK

STATES_MODULE, MAKE_STATE = "vllm_ascend.worker.v2.model_states", "init_asecnd_model_state"  # sic

current_fields: ContextVar[dict[str, Any]] = ContextVar("step_fields")


class MissingField(NamedTuple):
    description: str
    needed: Callable[[ModelConfig], bool]
    source: str  # what the model state must have
    field: str  # of `CommonAttentionMetadata`
    read: Callable[[Any, Any], Any]  # from the source and the input batch


SPANS = MissingField(
    "image spans",
    lambda model: model.is_mm_prefix_lm and not model.is_diffusion,
    "mm_prefix_ranges",
    "mm_req_doc_ranges",
    lambda spans, batch: spans and {row: spans.get(name, []) for row, name in enumerate(batch.req_ids)},
)
_MISSING_FIELDS = (
    SPANS,
    MissingField(
        "per-sequence causal flags",
        lambda model: model.is_diffusion,
        "diffusion_states",
        "causal",
        lambda states, batch: states.is_encoder_phase[batch.idx_mapping[: batch.num_reqs]],
    ),
    MissingField(
        "prompt lengths",
        lambda model: model.rswa_window is not None,
        "model_config",
        "rswa_prefix_lens",
        lambda _, batch: batch.seq_lens if batch.is_dummy else batch.prompt_lens,  # a dummy batch has none
    ),
)


def require(config: VllmConfig) -> None:
    """Refuse a model whose fields we cannot reach: it would be wrong, and nothing would say so."""
    if (needed := needed_by(config.model_config)) and not state_of(config).has_step_fields:
        missing = " and ".join(each.description for each in needed)
        raise RuntimeError(
            f"vllm-attn-plugin cannot get this model's {missing} from vllm-ascend, whose runner does not "
            f"call {STATES_MODULE}.{MAKE_STATE}. Install vllm-ascend 0.35 or 0.23, or {ACCEPT_STOCK}."
        )


def fields(model: ModelConfig) -> dict[str, Any]:
    """The fields of the step that is being prepared."""
    if not needed_by(model):
        return {}
    if (found := current_fields.get(None)) is None:
        raise RuntimeError("vllm-ascend built attention metadata outside its model state's prepare_attn.")
    return found


def needed_by(model: ModelConfig) -> list[MissingField]:
    return [each for each in _MISSING_FIELDS if each.needed(model)]

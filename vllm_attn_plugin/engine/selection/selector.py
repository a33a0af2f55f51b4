"""Selects what serves a dense layer: one of our kernels, or the stock backend."""

from dataclasses import replace

from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.audit.deployed_reading import is_sparse
from vllm_attn_plugin.engine.backend_names import ENGINE_KERNELS, kernel_of
from vllm_attn_plugin.engine.layers import Selection
from vllm_attn_plugin.engine.state import EngineState, forecast_of, state_of
from vllm_attn_plugin.kernels.route import conflict, report_unavailable
from vllm_attn_plugin.models.spec import Direction, LayerSpec


def select(config: VllmConfig, spec: LayerSpec, drafter: bool = False) -> Selection:
    """The selection for one layer: what the user asked for, or else what the platform's policy gives."""
    policy = state_of(config).policy
    auto = policy.select(config, spec, drafter)
    asked = _overruling(config, named_backend(config, spec))
    if asked is None or (drafter and not policy.replaces_drafters):
        return auto
    if asked.kernel is not None:
        return replace(asked, stock_faults=auto.stock_faults, lost=policy.lost_with(config, asked.kernel))
    mends = () if auto.kernel else tuple(name for name in auto.mends if not settings.skips(name))
    return replace(asked, stock_faults=auto.stock_faults, mends=mends)


def select_kinds(config: VllmConfig) -> None:
    """Store the selection for each kind of layer in the model's forecast."""
    forecast = forecast_of(config)
    forecast.selections = {spec: select(config, spec) for spec in forecast.specs}


def select_model(config: VllmConfig, named: AttentionBackendEnum | None = None) -> Selection:
    """The stored selections, summed up for the whole model. `named` defaults to `--attention-backend`."""
    asked = _overruling(config, named or config.attention_config.backend)
    return asked or state_of(config).policy.select_model(forecast_of(config).selections.values())


def named_backend(config: VllmConfig, spec: LayerSpec) -> AttentionBackendEnum | None:
    """The backend that vLLM's options name for this kind of layer, or else for all layers."""
    if not (by_kind := getattr(config.attention_config, "backend_per_kind", None)):
        return config.attention_config.backend
    from vllm.v1.attention.selector import get_attn_spec_kind

    attn_type = AttentionType.DECODER
    if spec.mask.direction is Direction.BIDIRECTIONAL:
        attn_type = AttentionType.ENCODER_DECODER if spec.cached else AttentionType.ENCODER_ONLY
    kind = get_attn_spec_kind(use_mla=False, has_sliding_window=bool(spec.mask.window), attn_type=attn_type)
    return by_kind.get(kind.value) or config.attention_config.backend


def _overruling(config: VllmConfig, named: AttentionBackendEnum | None) -> Selection | None:
    """The selection that overrules the policy, or None: the model's own needs, then the user's settings."""
    if config.model_config is not None and is_sparse(config.model_config):
        return Selection(None, "this model brings its own sparse attention")
    state, key = state_of(config), named and named.name
    if key not in state.requests:
        state.requests[key] = _request(state, named)
    if state.requests[key] is None and settings.skips(settings.ALL) and state.policy.has_stock_backend:
        return Selection(None, f"{settings.SKIP_VARIABLE}={settings.ALL} asks for it")
    return state.requests[key]


def _request(state: EngineState, named: AttentionBackendEnum | None) -> Selection | None:
    """The selection that our variable and vLLM's flag ask for. None for `auto` or an unavailable kernel."""
    variable, kernel = settings.backend(), kernel_of(named)
    if named is None:
        if variable in (settings.AUTO, settings.OFF):
            return None
        kernel, source = variable, f"{settings.BACKEND_VARIABLE}={variable}"
    else:
        source = f"--attention-backend {named.name}"
        # An unavailable kernel left the model to `auto`, under which vLLM may name a backend itself.
        if variable not in (settings.AUTO, settings.OFF, kernel, state.unavailable_kernel):
            raise conflict(source)
    if kernel and (cause := _unavailable(state, kernel)):
        report_unavailable(kernel, source, cause, settings.strict())
        state.unavailable_kernel = kernel
        return None
    return Selection(kernel, f"{source} asks for it")


def _unavailable(state: EngineState, kernel: str) -> str | None:
    cause = state.policy.unavailable(kernel)
    return cause if cause or kernel in ENGINE_KERNELS else "it serves attention() alone, not vLLM"

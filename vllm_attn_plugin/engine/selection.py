"""Who serves a model's dense layers: one of our kernels, or the engine's own backend.

The answer depends only on the settings and the configuration, so every worker reaches the same one.
"""

from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.backend_names import ENGINE_KERNELS, kernel_of
from vllm_attn_plugin.engine.policy import assumed_platform, current_policy, target_device
from vllm_attn_plugin.engine.record import record_of
from vllm_attn_plugin.engine.reference import is_sparse
from vllm_attn_plugin.engine.treatment import Treatment
from vllm_attn_plugin.kernels.route import Choice, conflict, get_kernel, report_unavailable
from vllm_attn_plugin.models.spec import Direction, LayerSpec


@dataclass(frozen=True)
class _Request:
    kernel: str
    source: str


def choose(config: VllmConfig, selected: AttentionBackendEnum | None = None) -> Choice:
    """For the whole model. `selected` defaults to `--attention-backend`."""
    return _overruling(config, selected) or current_policy().choose(config)


def treat(config: VllmConfig, spec: LayerSpec, drafter: bool = False) -> Treatment:
    """For one layer."""
    policy = current_policy()
    auto = policy.treat(config, spec, drafter)
    choice = _overruling(config, selected_for(config, spec))
    if choice is None or (drafter and not policy.takes_drafters):
        return auto
    if choice.kernel is not None:
        return Treatment(*choice, auto.stock_faults, lost=policy.lost_with(config, choice.kernel))
    corrections = () if auto.kernel else tuple(name for name in auto.corrections if not settings.skips(name))
    return Treatment(*choice, auto.stock_faults, corrections)


def runs_our_spans(config: VllmConfig, spec: LayerSpec) -> bool:
    """A stock layer that is corrected in place runs its spans on one of our kernels too."""
    treatment = treat(config, spec)
    return spec.mask.spans and bool(treatment.kernel or treatment.corrections)


def selected_for(config: VllmConfig, spec: LayerSpec) -> AttentionBackendEnum | None:
    if not (by_kind := getattr(config.attention_config, "backend_per_kind", None)):
        return None
    from vllm.v1.attention.selector import get_attn_spec_kind

    attn_type = AttentionType.DECODER
    if spec.mask.direction is Direction.BIDIRECTIONAL:
        attn_type = AttentionType.ENCODER_DECODER if spec.cached else AttentionType.ENCODER_ONLY
    kind = get_attn_spec_kind(use_mla=False, has_sliding_window=bool(spec.mask.window), attn_type=attn_type)
    return by_kind.get(kind.value)


def _overruling(config: VllmConfig, selected: AttentionBackendEnum | None) -> Choice | None:
    """What comes before the platform's policy: the model's own needs, then the user's settings."""
    if config.model_config is not None and is_sparse(config.model_config):
        return Choice(None, "this model brings its own sparse attention")
    selected = selected or config.attention_config.backend
    if (request := _request(selected, is_configured(config))) is not None:
        if (cause := _unavailable(request.kernel)) is None:
            return Choice(request.kernel, f"{request.source} asks for it")
        report_unavailable(request.kernel, request.source, cause, settings.strict())
    elif selected is not None:
        if record_of(config).backend_is_forced:
            return Choice(None, f"vLLM forces {selected.name} for this model")
        return Choice(None, f"--attention-backend {selected.name} asks for it")
    if settings.skips(settings.ALL) and current_policy().has_stock_backend:
        return Choice(None, f"{settings.SKIP_VARIABLE}={settings.ALL} asks for it")
    return None


def is_configured(config: VllmConfig) -> bool:
    """Whether the model's hooks have run. They may have replaced the user's `--attention-backend`."""
    return getattr(config.model_config, "config_updated", False)


def _request(selected: AttentionBackendEnum | None, after_hooks: bool) -> _Request | None:
    name, from_flag = settings.backend(), kernel_of(selected)
    variable = f"{settings.BACKEND_VARIABLE}={name}"
    if selected is None:
        return None if name in (settings.AUTO, settings.OFF) else _Request(name, variable)
    flag = f"--attention-backend {selected.name}"
    # An unavailable kernel left the model to `auto`, and so perhaps to a backend that its hook forced.
    fell_back = after_hooks and name in settings.KERNEL_NAMES and _unavailable(name)
    if name not in (settings.AUTO, from_flag) and not fell_back:
        raise conflict(flag)
    return _Request(from_flag, flag) if from_flag else None


def _unavailable(kernel: str) -> str | None:
    if kernel == assumed_platform():  # its vendor's package is taken to be installed
        return None
    cause = get_kernel(kernel).unavailable(target_device())
    return cause if cause or kernel in ENGINE_KERNELS else "it serves attention() alone, not vLLM"

"""The platform's choice of backend is ours for the layers that we serve."""

from collections.abc import Callable
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionType

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.backend_names import kernel_of
from vllm_attn_plugin.engine.policy import current_policy
from vllm_attn_plugin.engine.record import record_of
from vllm_attn_plugin.engine.selection import choose
from vllm_attn_plugin.engine.validation import check_encoder_layer
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap


def _backend_path(
    stock: Callable[..., str],
    platform: type,
    selected_backend: Any,
    attn_selector_config: Any,
    *args: Any,
    **kwargs: Any,
) -> str:
    config = get_current_vllm_config()
    if attn_selector_config.attn_type == AttentionType.ENCODER_ONLY:
        check_encoder_layer(config)
    is_dense = not (attn_selector_config.use_mla or attn_selector_config.use_sparse)
    kernel = None
    if is_dense and (layer := record_of(config).building):
        kernel = layer.treatment.kernel
        # vLLM sets this for the whole model, though some of its layers may get no spans.
        if kernel and not layer.spec.mask.spans:
            attn_selector_config = attn_selector_config._replace(use_mm_prefix=False)
    elif is_dense:
        kernel = choose(config, selected_backend).kernel
    if kernel is None:
        selected_backend = None if kernel_of(selected_backend) else selected_backend
        return stock(platform, selected_backend, attn_selector_config, *args, **kwargs)
    backend = resolve_name(path := current_policy().backend_path(kernel))
    if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
        raise ValueError(
            f"{backend.get_name()} cannot serve this model: {'; '.join(reasons)}. Change those options, "
            f"or set {settings.BACKEND_VARIABLE}=off to use the engine's own backend."
        )
    return path


def _edit(platforms: ModuleType) -> None:
    wrap(type(platforms.current_platform), "get_attn_backend_cls", _backend_path, ["attn_selector_config"])


PATCH = Patch(
    "backend_selection",
    purpose="The layers that the plugin serves get its backends",
    reason="vllm-ascend and the XPU platform ignore or reject a backend that is not theirs",
    scope="Every platform",
    exit="Once platforms honour a registered backend",
    edits={"vllm.platforms": _edit},
    skippable=False,
)

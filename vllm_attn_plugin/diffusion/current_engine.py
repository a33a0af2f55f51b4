"""Finds the `SharedState` of the engine that is building a layer."""

from weakref import WeakValueDictionary

from vllm.config import get_current_vllm_config_or_none
from vllm_omni.diffusion.config import get_current_diffusion_config_or_none
from vllm_omni.diffusion.forward_context import get_forward_context, is_forward_context_available

from vllm_attn_plugin.diffusion.shared import SharedState
from vllm_attn_plugin.kernels.base import Kernel


class EngineSharedState(SharedState):
    def __init__(self, config: object, kernel: Kernel, strict: bool) -> None:
        super().__init__(kernel, strict, _forward_context)
        self.config = config  # so that no other object gets its id


# Layers keep their model alive. On the configuration itself, it would be copied and pickled with that.
_models: WeakValueDictionary[tuple[int, Kernel, bool], EngineSharedState] = WeakValueDictionary()


def current_shared_state(kernel: Kernel, strict: bool) -> SharedState:
    """Speech models build their layers under vLLM's configuration. A layer with neither stands alone."""
    config = get_current_diffusion_config_or_none() or get_current_vllm_config_or_none() or object()
    return _models.setdefault((id(config), kernel, strict), EngineSharedState(config, kernel, strict))


def _forward_context() -> object:
    return get_forward_context() if is_forward_context_available() else None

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
        self.config = config  # kept alive, so that no other object can reuse its id


# Each state lives as long as its layers. Stored on the configuration, it would be copied and pickled too.
_models: WeakValueDictionary[tuple[int, Kernel, bool], EngineSharedState] = WeakValueDictionary()


def current_shared_state(kernel: Kernel, strict: bool) -> SharedState:
    """The state shared by the layers built under the current diffusion or vLLM configuration.

    Speech models build their layers under vLLM's. A layer built under neither gets a state of its own.
    """
    config = get_current_diffusion_config_or_none() or get_current_vllm_config_or_none() or object()
    return _models.setdefault((id(config), kernel, strict), EngineSharedState(config, kernel, strict))


def _forward_context() -> object:
    return get_forward_context() if is_forward_context_available() else None

"""DiffusionGemma: the self-conditioning state is written in its own dtype."""

import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from vllm.platforms import current_platform

from vllm_attn_plugin.engine.patches.fixes.diffusion_gemma_eager import MODEL_TYPES, MODULE
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap

_STEP = "_compiled_sample_step"
_CONVERTS = r"sc_embeds\[decode_slots\] = .*\.to\(sc_embeds\.dtype\)"


def _needed(module: ModuleType) -> bool:
    if current_platform.is_cuda_alike() or not hasattr(module, _STEP):
        return False
    # Read the source, since a call would need some thirty tensors. The patch is harmless where it is not
    # needed.
    return not re.search(_CONVERTS, inspect.getsource(getattr(module, _STEP)))


def _in_state_dtype(step: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    call = inspect.signature(step).bind(*args, **kwargs)
    # The embeddings are multiplied by `normalizer` last. As a scalar it would take their dtype; as a vector
    # it gives the product its own.
    call.arguments["normalizer"] = call.arguments["normalizer"].to(call.arguments["sc_embeds"]).reshape(1)
    return step(*call.args, **call.kwargs)


def _edit(module: ModuleType) -> None:
    wrap(module, _STEP, _in_state_dtype, ["sc_embeds", "normalizer"])


PATCH = Patch(
    "diffusion_gemma_dtype",
    purpose="DiffusionGemma's self-conditioning state is written in its own dtype",
    reason="The sampler assigns half-precision embeddings into a float32 buffer. Compiled code converts "
    "them; eager torch raises",
    scope="Off CUDA and ROCm, where the sampler's step never consults the buffer's dtype (vLLM 0.30)",
    exit="Once support for vLLM 0.30 is dropped",
    edits={MODULE: _edit},
    needed=_needed,
    model_types=MODEL_TYPES,
)

"""An older vLLM gets the fields of later releases, with the values that mean "not in use"."""

from functools import partial
from types import ModuleType
from typing import Any

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member


def _add_defaults(class_name: str, defaults: dict[str, Any], module: ModuleType) -> None:
    owner = member(module, class_name)
    for name, value in defaults.items():
        if not hasattr(owner, name):
            setattr(owner, name, value)


PATCH = Patch(
    "absent_fields",
    purpose="An older vLLM has the fields for diffusion, R-SWA and a step's spans, and they read as unused",
    reason="The plugin reads those fields for every model, and vLLM 0.23 has none of them",
    scope="Each field that the installed vLLM lacks",
    exit="Once support for vLLM 0.29 is dropped",
    edits={
        "vllm.config.model": partial(
            _add_defaults, "ModelConfig", {"is_diffusion": False, "rswa_window": None}
        ),
        "vllm.v1.attention.backend": partial(
            _add_defaults, "CommonAttentionMetadata", {"mm_req_doc_ranges": None, "rswa_prefix_lens": None}
        ),
    },
)

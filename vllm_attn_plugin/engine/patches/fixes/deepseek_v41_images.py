"""DeepSeek V4.1: image tokens use the same causal window as text."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _needed(configs: ModuleType) -> bool:
    config = member(configs, "DeepseekV41Config")(vision_config={"num_hidden_layers": 1})
    return getattr(config, "is_mm_prefix_lm", False)


def _no_prefix(init: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    init(config, *args, **kwargs)
    # `vision_max_n_token` stays: preprocessing sizes images by it.
    config.is_mm_prefix_lm = config.mm_prefix_clamp_sliding_window = False


def _narrow_builder(init: Callable[..., None], builder: Any, *args: Any, **kwargs: Any) -> None:
    init(builder, *args, **kwargs)
    declared = getattr(builder.vllm_config.model_config.hf_config, "is_mm_prefix_lm", None)
    if declared is False and member(builder, "max_image_tokens"):
        builder.max_image_tokens, builder.prefill_index_width = 0, builder.window_size
        indices = member(builder, "prefill_swa_indices")
        builder.prefill_swa_indices = indices.new_zeros(*indices.shape[:-1], builder.window_size)


def _edit_config(module: ModuleType) -> None:
    wrap(member(module, "DeepseekV41Config"), "__init__", _no_prefix)


def _edit_builder(module: ModuleType) -> None:
    wrap(member(module, "DeepseekSparseSWAMetadataBuilder"), "__init__", _narrow_builder)


def _edit_layer(module: ModuleType) -> None:
    # Pin the width at 0 with a property, since the constructor both sets it and warms its kernels up for it.
    layer = member(module, "DeepseekV4Attention")
    layer.max_image_tokens = property(lambda self: 0, lambda self, width: None)


PATCH = Patch(
    "deepseek_v41_images",
    purpose="DeepSeek V4.1's image tokens use the causal window",
    reason="vLLM gives V4.1 the rule of V4 Vision-Exp, in which an image's tokens see one another and reach "
    "past the window. V4.1 was trained without that rule; V4 keeps it",
    scope="Where a V4.1 config with a vision tower declares a multimodal prefix (vLLM 0.30), on every "
    "platform",
    exit="Once support for vLLM 0.30 is dropped",
    edits={
        "vllm.transformers_utils.configs.deepseek_v41": _edit_config,
        "vllm.v1.attention.backends.mla.sparse_swa": _edit_builder,
        "vllm.models.deepseek_v41.attention": _edit_layer,
    },
    needed=_needed,
    model_types=("deepseek_v41",),
)

"""DeepSeek V4 on vllm-ascend: where an image's tokens cannot see one another, and how layers rotate."""

from collections.abc import Iterator
from copy import copy
from functools import partial
from importlib import import_module
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.layers import RotaryTable
from vllm_attn_plugin.engine.refusals import refusal
from vllm_attn_plugin.engine.selection.untested import unproven
from vllm_attn_plugin.platforms.ascend import release

PATCH_NAME, MODEL_TYPE = "deepseek_v4_images", "deepseek_v4"
# This refusal has a name of its own, so that lifting it keeps the patch for the other layers.
COMPRESSED_REFUSAL = "deepseek_v4_images_compressed"
_TEXT_ONLY = """serve text alone with --limit-mm-per-prompt '{"image": 0}'"""


def has_images(model: ModelConfig | None) -> bool:
    return model is not None and model.hf_config.model_type == MODEL_TYPE and model.is_mm_prefix_lm


def problems(config: VllmConfig) -> Iterator[Exception]:
    if not has_images(config.model_config) or settings.skips(PATCH_NAME):
        return
    yield from unproven(config, "image spans", ("vllm", "vllm-ascend"))
    options, dtype = [], config.cache_config.cache_dtype
    # The FP8 adapter drops the spans, and may then let text see later tokens too.
    if dtype.startswith("turboquant") or (release.is_950() and dtype not in ("auto", "bfloat16")):
        options.append(f"kv_cache_dtype={dtype}")
    if (size := config.parallel_config.prefill_context_parallel_size) > 1:
        options.append(f"prefill_context_parallel_size={size}")
    for option in options:
        text = f"With {option}, an image's tokens would not see one another. Leave that out, or {_TEXT_ONLY}."
        yield refusal(PATCH_NAME, NotImplementedError(text))
    # The kernel's source shows this: sparse_attn_sharedkv_scfa_kernel.h, in the wheel for A2 and A3.
    if not release.is_950():
        text = (
            "In DeepSeek V4's layers that compress by 4, an image's tokens would not see one another, "
            "because vllm-ascend's kernel for A2 and A3 discards their spans. "
            f"Use an Ascend 950, or {_TEXT_ONLY}."
        )
        yield refusal(COMPRESSED_REFUSAL, NotImplementedError(text))


def rotary_tables(rotary: Any) -> list[RotaryTable]:
    """Those of vllm-ascend's rotary embedding for V4 and V4.1, which repeats each value for a pair."""
    if not hasattr(rotary, "full_rope_cos"):
        return []
    cos, sin = rotary.full_rope_cos[:, 0, 0], rotary.full_rope_sin[:, 0, 0]
    tables = [RotaryTable(cos[:, first::2], sin[:, first::2]) for first in range(2)]
    if hasattr(rotary, "flashmla_rope_table"):
        tables.append(RotaryTable(*rotary.flashmla_rope_table.chunk(2, -1)))
    return tables


def assume_yarn_in_every_layer() -> None:
    """For `explain`, make vLLM's V4 do as vllm-ascend's, which gives YaRN to layers without groups too."""
    attention: Any = import_module("vllm.models.deepseek_v4.attention")
    if build := getattr(attention, "build_deepseek_v4_rope", None):
        attention.build_deepseek_v4_rope = partial(_with_yarn, build)


def _with_yarn(build: Any, config: Any, *, compress_ratio: int, **sizes: int) -> Any:
    if compress_ratio <= 1:
        config = copy(config)
        config.compress_rope_theta = config.rope_theta
    return build(config, compress_ratio=max(compress_ratio, 2), **sizes)

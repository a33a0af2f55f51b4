"""Every patch. Each has a `name`, a one-line `purpose`, and `is_active()` for this engine."""

from vllm_attn_plugin.patches import (
    deepseek_v41_images,
    diffusion_gemma_dtype,
    diffusion_gemma_eager,
    long_span_cache_hits,
    long_spans,
    oversized_images,
    whole_images,
)

PATCHES = (
    deepseek_v41_images.PATCH,
    diffusion_gemma_eager.PATCH,  # before the next, which wraps a function that this one replaces
    diffusion_gemma_dtype.PATCH,
    whole_images.PATCH,
    oversized_images.PATCH,
    long_spans.PATCH,
    long_span_cache_hits.PATCH,
)


def install_patches() -> None:
    for patch in PATCHES:
        patch.install()

"""Fixes for faults in vLLM."""

ORDER = (
    "absent_fields",
    "rope_overrides",
    "marked_padding",
    "whole_images",
    "cut_images",
    "overlapping_images",
    "oversized_images",  # measures images that the patch above has separated
    "long_spans",
    "long_span_cache_hits",
    "prompt_spans",
    "preempted_prompts",
    "block_pooling",
    "deepseek_v41_images",
    "diffusion_gemma_eager",
    "diffusion_gemma_dtype",  # wraps a function that the patch above replaces
)

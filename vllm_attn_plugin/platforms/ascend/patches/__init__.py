"""Changes to vllm-ascend, one to a file."""

ORDER = (
    "ascend_platform_check",
    "ascend_worker",
    "ascend_cache_split",
    "ascend_flash_package",
    "ascend_step_fields",
    "ascend_v1_spans",
    "ascend_causal_window",
    "ascend_encoder_window",
    "ascend_sink_drafts",
    "ascend_span_steps",  # after the other wrappers of attention, which image steps must bypass
    "deepseek_v4_images",
)

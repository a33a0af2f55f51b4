"""Changes to vLLM on an XPU, one to a file."""

ORDER = ("xpu_cache_check", "deepseek_v4_sink")

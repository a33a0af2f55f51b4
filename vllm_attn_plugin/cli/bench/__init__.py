"""`vllm-attn bench`: times our kernels and their installed peers in one run."""

"""`vllm-attn verify`: the kernels against the reference, or a model against transformers."""

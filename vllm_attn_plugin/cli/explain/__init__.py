"""`vllm-attn explain`."""

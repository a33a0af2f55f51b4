"""`vllm-attn explain`: a model's attention rules, and the backends that would serve them."""

"""`vllm-attn doctor`: whether the engine would start here, and with which kernel."""

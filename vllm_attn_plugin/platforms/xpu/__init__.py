"""Intel GPUs: vLLM's own XPU platform, with our choice of attention."""

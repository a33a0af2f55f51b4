"""Intel GPUs: vLLM's own XPU platform, with our selection of attention backends."""

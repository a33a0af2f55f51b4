"""Changes to vLLM on an XPU, one to a file."""

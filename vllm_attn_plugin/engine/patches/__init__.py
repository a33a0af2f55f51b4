"""Changes to vLLM on every platform, one to a file."""

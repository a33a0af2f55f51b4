"""Changes to vllm-omni, one to a file."""

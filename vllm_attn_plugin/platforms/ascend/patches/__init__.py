"""Changes to vllm-ascend, one to a file."""

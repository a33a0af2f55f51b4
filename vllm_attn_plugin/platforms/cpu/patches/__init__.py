"""Changes to vLLM in a worker of the CPU platform, one to a file."""

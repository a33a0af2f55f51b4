"""vLLM: entry points, the backend, start-up validation and platforms."""

"""Changes to vLLM in a worker of the CPU platform, one to a file."""

ORDER = ("cpu_runner", "cpu_prompt_spans", "cpu_linear", "cpu_experts", "cpu_gated_delta_net", "cpu_indexer")

"""The plugin's attention backends, as vLLM calls them in each step."""

"""The plugin inside vLLM: start-up, the backends and the patches. Begin with `lifecycle.py`."""

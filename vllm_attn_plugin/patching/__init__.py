"""Patching vLLM, vllm-ascend or vllm-omni: once, lazily, and never in silence."""

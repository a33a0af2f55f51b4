"""The engine's log. vLLM gives handlers and levels only to loggers under its own name."""

from vllm.logger import init_logger

logger = init_logger("vllm.attn_plugin")

"""Asks a model's own code in transformers what its attention layers see. It reads no weights."""

from functools import partial
from typing import Any

from vllm_attn_plugin.models.isolation import IsolatedError, run_isolated
from vllm_attn_plugin.models.reading import Reading

TIME_LIMIT = 30.0  # seconds. It takes about one


def read_reference(config: Any, architecture: str | None, trust_remote_code: bool, length: int) -> Reading:
    """For sequences of up to `length` tokens. What goes wrong becomes the reading's `problem`."""
    try:
        from vllm_attn_plugin.models.tracing import trace

        return run_isolated(partial(trace, config, architecture, trust_remote_code, length), TIME_LIMIT)
    except (IsolatedError, ImportError, OSError) as error:
        return Reading(problem=f"its reference cannot be read: {error}")

"""Asks a model's own code in transformers what its attention layers see. It reads no weights."""

from functools import partial

from vllm_attn_plugin.models.checkpoint import Checkpoint
from vllm_attn_plugin.models.isolation import IsolatedError, UnfinishedError, run_isolated
from vllm_attn_plugin.models.reading import Reading

TIME_LIMIT = 300.0  # seconds. It takes about one on an idle host


def read_reference(checkpoint: Checkpoint, length: int, bidirectional: bool = False) -> Reading:
    """Read the model's attention rules for sequences of up to `length` tokens.

    A failure becomes the reading's `problem`. `bidirectional` reads the model as under `is_causal=False`.
    """
    try:
        from vllm_attn_plugin.models.tracing import trace

        return run_isolated(partial(trace, checkpoint, length, bidirectional), TIME_LIMIT)
    except (IsolatedError, ImportError) as error:
        unfinished = isinstance(error, UnfinishedError)
        return Reading(problem=f"its reference cannot be read: {error}", unfinished=unfinished)

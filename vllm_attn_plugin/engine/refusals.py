"""Refusals are start-up errors with names, so that an operator can lift one and keep the rest."""

from collections.abc import Iterable

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.log import logger

# What goes wrong if each refusal is lifted. A platform's own refusals are in `Policy.skippable`.
REFUSALS = {
    "sharded_encoder": "Each rank sees only its shard of a bidirectional sequence",
    "context_parallelism": "A kernel of the plugin sees only one rank's keys",
    "image_budget": "An image that fits no prefill chunk is never scheduled",
    "encoder_budget": "A sequence longer than the token budget is never scheduled",
    "remote_span_hits": "A KV connector's hit can end inside an image, whose rest then misses keys",
    "fp8_query": "The first request fails",
    "draft_metadata": "The first request fails",
    "bidirectional_generation": "A bidirectional model generates as if it were causal",
    "prompt_sharing": "A bidirectional prompt's keys are reused, or drafts are verified, under another rule",
    "prompt_runner": "A bidirectional prompt runs causal",
    "shared_encoder_keys": "A bidirectional model whose layers share keys runs causal",
    "dual_chunks": "Beyond its first chunk, the model sees positions that it was not trained on",
    "wrong_layer": "A layer that the probe found wrong on this device is served",
    "position_table": "A request that is longer than the model's table of positions ends the server",
    "unlike_reference": "A mismatch with the reference that has no mend is served",
    "unchecked": "Strict mode serves a model that was not compared with its reference",
    "unfinished_reading": "A replica that could not read the reference serves without its mends",
    "untested_release": "On an engine that was never tested, a rule that nothing has proved is served",
    "unknown_option": "An option or metadata field that the plugin does not know is dropped",
    "image_scheduler": "A scheduler may cut an image in two, whose first tokens then miss its last",
}


def refusal(name: str, error: Exception) -> Exception:
    """Make `error` a refusal called `name`, add how to lift it to its message, and return it."""
    error.args = (f"{error} [{settings.SKIP_VARIABLE}={name} lifts this refusal.]",)
    vars(error)["refusal_name"] = name
    return error


def refuse(problems: Iterable[Exception]) -> None:
    """Raise, as one error, all the problems that the user has not skipped."""
    standing = []
    # Layers of several kinds can have the same problem.
    for text, problem in {str(problem): problem for problem in problems}.items():
        if (name := getattr(problem, "refusal_name", None)) and settings.skips(name):
            logger.warning_once("vllm-attn-plugin: not refusing %s: %s", name, text.rpartition(" [")[0])
        else:
            standing.append(problem)
    if len(standing) == 1:
        raise standing[0]
    if standing:
        listed = "".join(f"\n  - {problem}" for problem in standing)
        raise type(standing[0])(f"This configuration has {len(standing)} problems:{listed}")

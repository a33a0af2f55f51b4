"""Refuses, before weights load, a configuration that cannot work. Reports all its problems at once."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_attn_plugin.engine.platforms.host import Choice, current_host


def validate(config: VllmConfig, choice: Choice) -> None:
    problems = [*_context_parallelism(config, choice), *current_host().problems(config, choice)]
    if len(problems) == 1:
        raise problems[0]
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise type(problems[0])(f"This configuration has {len(problems)} problems:{listed}")


def _context_parallelism(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    for setting in ("prefill_context_parallel_size", "decode_context_parallel_size"):
        if choice.kernel and (size := getattr(config.parallel_config, setting)) > 1:
            yield NotImplementedError(
                f"{setting}={size} is not supported by the {choice.kernel} kernel, which needs all of a "
                "sequence's keys on one rank. Set it to 1, and use tensor parallelism instead."
            )

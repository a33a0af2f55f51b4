"""Reads an operator's `vllm serve` line, with vLLM's own parser."""

import logging
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm_attn_plugin import entry_points, settings
from vllm_attn_plugin.cli.machine import import_vllm
from vllm_attn_plugin.cli.output import SECRET, UsageError, one_line


def engine_arguments(words: list[str]) -> tuple[Any, Namespace]:
    """vLLM's `EngineArgs` for a model that exists, and all that the line sets, the server's options too."""
    if words and not words[0].startswith("-"):
        _found(words[0])  # so that a typo need not wait for vLLM's import
    vllm = import_vllm()
    from vllm.config import AttentionConfig

    try:
        if settings.backend() != settings.OFF:
            entry_points.validate_skips()
    except ValueError as error:
        raise UsageError(error) from error
    try:
        with _unlogged():
            serving = _parsed(words)
            arguments = vllm.EngineArgs.from_cli_args(serving)
        AttentionConfig.validate_backend_before(arguments.attention_backend)
    except UsageError as error:
        raise UsageError(_without_secrets(str(error), words)) from None
    except Exception as error:  # a bad --config file alone can raise three kinds of error
        cause = getattr(error, "problem", None) or one_line(
            error, 1000
        )  # YAML's whole message quotes the file
        raise UsageError(_without_secrets(f"vLLM cannot use {' '.join(words)!r}: {cause}", words)) from None
    _require_config(arguments)
    return arguments, serving


def native_class_advice(model: Any) -> str:
    """The cure for a model that fails on the Transformers backend, if vLLM has a class of its own for it."""
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    name = MODEL_MAPPING_NAMES.get(model.hf_config.model_type)
    if (
        not model.using_transformers_backend()
        or any(each.endswith("CausalLM") for each in model.architectures)
        or name not in model.registry.get_supported_archs()
        or name in model.architectures
    ):
        return ""
    return (
        f""" vLLM has its own class for this model: pass --hf-overrides '{{"architectures": ["{name}"]}}'."""
    )


def advice_for(engine: Any) -> str:
    """`native_class_advice`, for vLLM's `EngineArgs` under which start-up has failed."""
    try:
        return native_class_advice(engine.create_model_config())
    except Exception:  # the error that is being reported came from here
        return ""


def _parsed(words: list[str]) -> Namespace:
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> None:
        raise UsageError(message)

    parser = make_arg_parser(FlexibleArgumentParser(add_help=False))
    parser.error = refuse
    parser.set_defaults(model=None)
    # vLLM reads the file only after a bare `--config`.
    split = [
        part for word in words for part in (word.split("=", 1) if word.startswith("--config=") else [word])
    ]
    serving = parser.parse_args(split)
    if not (model := serving.model_tag or serving.model):
        raise UsageError(f"{' '.join(words)!r} names no model. Give one first, or after --model.")
    serving.model = _found(model)
    return serving


def _found(model: str) -> str:
    path = Path(model := model.strip()).expanduser()
    if not model:
        raise UsageError("The model's name is empty. Name a model or a folder.")
    if path.exists():
        return str(path.parent if path.name == "config.json" else path)
    if model.startswith(("/", ".", "~")):  # vLLM would go on to look for this path on the hub
        raise UsageError(f"There is no folder {model!r}.")
    return model


def _require_config(arguments: Any) -> None:
    from vllm.transformers_utils.config import get_config

    try:
        with _unlogged():
            source, revisions = (
                arguments.hf_config_path or arguments.model,
                (arguments.revision, arguments.code_revision),
            )
            get_config(
                source,
                arguments.trust_remote_code,
                *revisions,
                arguments.config_format,
                token=arguments.hf_token,
            )
    except Exception as error:
        # A first line that ends in a colon only announces the cause.
        cause = " ".join(re.split(r"(?<!:)\n|Please verify", str(error))[0].split())
        raise UsageError(f"No model config can be read from {arguments.model!r}: {cause}") from error


def _without_secrets(text: str, words: list[str]) -> str:
    flag = ""
    for word in words:
        flag, _, value = word.partition("=") if word.startswith("--") else (flag, "", word)
        text = text.replace(value, "***") if value and SECRET.search(flag) else text
    return text


@contextmanager
def _unlogged() -> Iterator[None]:
    """Silence logging, since vLLM logs a failure before raising it, at times with a traceback per try."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)

"""Which class of transformers is a checkpoint's reference, and under which configuration."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import transformers
from huggingface_hub import constants, errors
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from vllm_attn_plugin.models.checkpoint import Checkpoint
from vllm_attn_plugin.models.isolation import IsolatedError, UnfinishedError

_GENERATING = tuple(
    f"AutoModelFor{head}"
    for head in ("ImageTextToText", "SpeechSeq2Seq", "MultimodalLM", "Seq2SeqLM", "CausalLM")
)
_CLASSIFYING = tuple(
    f"AutoModelFor{head}" for head in ("SequenceClassification", "TokenClassification", "MaskedLM")
)
# For each task, groups of auto classes. The first group that has a class for the checkpoint is used.
_AUTO_CLASSES = {
    "generate": (_GENERATING, ("AutoModel",)),
    "embed": (("AutoModel",), _GENERATING, _CLASSIFYING),
    "classify": (_CLASSIFYING, ("AutoModel",), _GENERATING),
}
_SNAPSHOT = re.compile(r"(?P<cache>.*)/models--(?P<name>[^/]+)/snapshots/\w+/?")


class NoReferenceError(IsolatedError):
    """Neither transformers nor the checkpoint has code for this model."""


class Reference(NamedTuple):
    model_class: Any
    config: Any

    @property
    def is_remote(self) -> bool:
        """Whether the code came with the checkpoint."""
        return not _is_of_transformers(self.model_class)


def resolve_reference(checkpoint: Checkpoint) -> Reference:
    """What transformers' auto class for the task would load, if the overrides stood in `config.json`.

    This runs the checkpoint's own code if that is trusted.
    """
    with _without_engines_classes():
        config = _configuration(checkpoint)
        model_class = _model_class(checkpoint, config)
    text_config = config.get_text_config()
    if getattr(model_class, "config_class", None) is type(text_config):  # it is the language model alone
        config = text_config
    return Reference(model_class, config)


def _configuration(checkpoint: Checkpoint) -> Any:
    source, parsed = checkpoint.config_source or checkpoint, checkpoint.engine_config
    if type(parsed) is PreTrainedConfig:  # a model class's defaults would fill the missing fields
        raise NoReferenceError("the checkpoint is not in transformers' format")
    may_be_converted = _is_of_transformers(type(parsed))
    try:
        fields = _with_overrides(_stated_fields(source), checkpoint)
        config = _from_fields(fields, source)
        if not may_be_converted:
            return config
        if parsed.model_type in (config.model_type, fields["model_type"]) and _sizes(config) == _sizes(
            parsed
        ):
            return config
    except Exception as error:
        # Fall back to the engine's configuration, but not under overrides: the engine derives no fields from
        # them, so it may be stale.
        if isinstance(error, UnfinishedError) or checkpoint.overrides or not may_be_converted:
            raise
    return _from_fields(json.loads(parsed.to_json_string(False)) | {"model_type": parsed.model_type}, source)


def _sizes(config: Any) -> list[int | None]:
    text = vars(config.get_text_config())
    return [text.get(name) for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")]


def _stated_fields(source: Checkpoint) -> dict[str, Any]:
    if Path(source.name).is_file():
        raise NoReferenceError("the checkpoint is not in transformers' format")
    with _fetching():
        return PreTrainedConfig.get_config_dict(source.name, **source.hub_options)[0]


def _from_fields(fields: dict[str, Any], source: Checkpoint) -> Any:
    if source.trust_remote_code and (own := (fields.get("auto_map") or {}).get("AutoConfig")):
        return _remote_class(own, source).from_dict(deepcopy(fields), name_or_path=source.name)
    if fields.get("model_type") not in CONFIG_MAPPING:
        raise _unknown(f"model type {fields.get('model_type')}", fields.get("auto_map"))
    # Go through a file: `AutoConfig` decides by more than the model type, and reads nothing but files.
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields, default=_plain))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = source.name
    return config


def _plain(value: Any) -> Any:
    """The JSON form of an override that is a configuration or a dtype."""
    return value.to_dict() if isinstance(value, PreTrainedConfig) else str(value).removeprefix("torch.")


def _with_overrides(fields: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    if not (overrides := checkpoint.overrides):
        return fields
    stated = checkpoint.engine_config
    if callable(overrides) or stated is None:
        stated = _from_fields(fields, checkpoint.config_source or checkpoint)
    if callable(overrides):
        overrides = _changes(stated, overrides(deepcopy(stated)))
    return _merged(fields, overrides, stated)


def _changes(before: Any, after: Any) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name, value in vars(after).items():
        old = getattr(before, name) if name == "model_type" else vars(before).get(name, ...)
        if isinstance(value, PreTrainedConfig) and isinstance(old, PreTrainedConfig):
            changes |= {name: inner} if (inner := _changes(old, value)) else {}
        elif value != old:
            changes[name] = value
    return changes


def _merged(fields: dict[str, Any], overrides: dict[str, Any], config: Any, nested: bool = False) -> dict:
    """Apply `overrides` as vLLM does: a dictionary replaces a field at the top, and updates a nested one."""
    merged = dict(fields)
    count, fewer = fields.get("num_hidden_layers"), overrides.get("num_hidden_layers")
    if count and fewer:  # transformers rejects a list with more entries than there are layers
        lists = (name for name, value in fields.items() if "layer" in name and isinstance(value, list))
        merged |= {name: fields[name][:fewer] for name in lists if len(fields[name]) == count}
    for name, value in overrides.items():
        part = vars(config).get(name) if config is not None else None
        if name == "rope_parameters" and isinstance(value, dict):
            merged |= _rope_fields(fields, value)
        elif isinstance(value, dict) and isinstance(part, PreTrainedConfig):
            merged[name] = _merged(fields.get(name) or part.to_dict(), value, part, nested=True)
        elif isinstance(value, dict) and nested and isinstance(fields.get(name), dict):
            merged[name] = _merged(fields[name], value, None, nested=True)
        else:
            merged[getattr(config, "attribute_map", {}).get(name, name)] = value
            merged |= {name: value} if name in fields else {}
    return merged


def _rope_fields(fields: dict[str, Any], block: dict[str, Any]) -> dict[str, Any]:
    """A whole rope block, also under any older keys that the file has: those would outrank it."""
    older: dict[str, Any] = {}
    if "rope_theta" in block:  # it is one block for all layers
        scales = block.get("rope_type", "default") != "default" or "mrope_section" in block
        older = {name: block[name] for name in ("rope_theta", "partial_rotary_factor") if name in block}
        older["rope_scaling"] = block | {"type": block.get("rope_type", "default")} if scales else None
    stated = {name: value for name, value in ({"rope_scaling": None} | older).items() if name in fields}
    return stated | {"rope_parameters": block}


def _model_class(checkpoint: Checkpoint, config: Any) -> Any:
    offered = getattr(config, "auto_map", None) or {}
    remote = offered if checkpoint.trust_remote_code else {}
    architecture = next(iter(config.architectures or ()), None)
    named = getattr(transformers, architecture or "", None)
    # A publisher who names an unknown class has changed something, so transformers' own is no reference.
    is_known = architecture is None or named is not None
    for group in _AUTO_CLASSES[checkpoint.task]:
        if paths := [remote[auto] for auto in group if auto in remote]:
            path = next((each for each in paths if each.endswith(f".{architecture}")), paths[0])
            return _remote_class(path, checkpoint)
        if is_known and (classes := [each for auto in group for each in _own_classes(auto, config)]):
            return named if named in classes else classes[0]
    if named is not None and isinstance(config, named.config_class):  # no auto class lists it
        return named
    raise _unknown(architecture or config.model_type, not remote and offered)


def _own_classes(auto: str, config: Any) -> tuple:
    mapping = getattr(getattr(transformers, auto, None), "_model_mapping", {})
    # By model type too, since a checkpoint can bring a configuration class and no model.
    own = CONFIG_MAPPING[config.model_type] if config.model_type in CONFIG_MAPPING_NAMES else None
    found = mapping.get(own, ()) if own is not None and isinstance(config, own) else ()
    return tuple(found) if isinstance(found, list | tuple) else (found,)


def _unknown(what: str, has_untrusted_code: Any) -> NoReferenceError:
    lack = "--trust-remote-code is off" if has_untrusted_code else "the checkpoint brings no code for it"
    return NoReferenceError(f"transformers has no {what}, and {lack}")


def _remote_class(path: str, checkpoint: Checkpoint) -> Any:
    name, options = checkpoint.name, checkpoint.hub_options
    # Offline, vLLM names a repository by its snapshot's folder, which has only that commit's code.
    if checkpoint.code_revision and (snapshot := _SNAPSHOT.fullmatch(name)):
        name, options = snapshot["name"].replace("--", "/"), options | {"cache_dir": snapshot["cache"]}
    with _fetching():
        return get_class_from_dynamic_module(path, name, **options)


@contextmanager
def _fetching() -> Iterator[None]:
    """Raise `UnfinishedError` if the hub cannot be reached. A file that does not exist raises as usual."""
    try:
        yield
    except OSError as error:
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        unreached = isinstance(cause, errors.LocalEntryNotFoundError) or status == 429 or status >= 500
        if unreached and not constants.HF_HUB_OFFLINE:
            raise UnfinishedError("its files could not be fetched from the hub") from error
        raise


@contextmanager
def _without_engines_classes() -> Iterator[None]:
    """Hide the configuration classes that vLLM and its plugins register. Some shadow transformers' own."""
    registered = CONFIG_MAPPING._extra_content
    CONFIG_MAPPING._extra_content = {
        name: each for name, each in registered.items() if not each.__module__.startswith("vllm")
    }
    try:
        yield
    finally:
        CONFIG_MAPPING._extra_content = registered


def _is_of_transformers(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")

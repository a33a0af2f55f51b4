"""Turns the many ways in which people override a rotation into the one form that every reader takes."""

import json
from copy import deepcopy
from typing import Any

_BLOCKS = ("rope_scaling", "rope_parameters")  # the old key and the new
# These stay as the checkpoint has them when a new block does not mention them: they are no part of a scaling.
_KEPT = (
    *("rope_theta", "partial_rotary_factor", "rope_dim", "mrope_section", "mrope_interleaved"),
    *("xdrope_section", "interleaved", "llama_4_scaling_beta"),
)
_LOOSE = ("rope_theta", "partial_rotary_factor")  # these may also stand beside the block
_LENGTHS = ("max_position_embeddings", "original_max_position_embeddings")
_GLOBAL = "full_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def split_overrides(
    overrides: dict[str, Any],
) -> tuple[dict[str, Any], dict[tuple[str, ...], dict[str, Any]]]:
    """The overrides that do not concern positions, and those that do, by the path of their configuration."""
    others: dict[str, Any] = {}
    found: dict[tuple[str, ...], dict[str, Any]] = {}
    for name, value in overrides.items():
        if name in (*_BLOCKS, *_LOOSE, *_LENGTHS):
            found.setdefault((), {})[name] = value
        elif isinstance(value, dict) and value and name.endswith("_config") and name != "quantization_config":
            rest, inner = split_overrides(value)
            others |= {name: rest} if rest else {}
            found |= {(name, *path): fields for path, fields in inner.items()}
        else:
            others[name] = value
    return others, found


def whole_fields(config: Any, stated: dict[str, Any]) -> dict[str, Any]:
    """The fields to set on one configuration so that `stated` takes effect.

    Raises `ValueError` if it cannot.
    """
    fields = {name: stated[name] for name in _LENGTHS if name in stated}
    loose = {name: stated[name] for name in _LOOSE if stated.get(name) is not None}
    given = next((stated[name] for name in _BLOCKS if stated.get(name)), None)
    if not (loose or any(name in stated for name in _BLOCKS)):
        return fields
    if not isinstance(given, dict | None):
        raise _useless(f"{given!r} is no block of rope parameters", {"rope_parameters": _YARN})
    blocks = deepcopy(getattr(config, "rope_parameters", None)) or {}
    if not blocks and vars(config).keys().isdisjoint(("rope_theta", *_BLOCKS)):
        if not (given or loose):
            return fields
        raise ValueError(
            f"--hf-overrides sets a rotation, which would do nothing: {config.model_type} has no rotary "
            "embedding that its configuration controls. Leave that override out."
        )
    replaces = any(name in stated for name in _BLOCKS)
    if not _is_by_layer(blocks):
        blocks = _block(config, blocks, given or {} if replaces else None, loose, fields)
        fields |= {name: blocks[name] for name in _LOOSE if name in blocks and name in vars(config)}
        changed = [blocks]
    else:
        by_layer = _by_layer(blocks, given, replaces)
        blocks |= {kind: _block(config, blocks[kind], new, loose, fields) for kind, new in by_layer.items()}
        changed = [blocks[kind] for kind in by_layer]
    # vLLM and transformers take this field to be extended already, and published recipes leave it out.
    extended = [each[_LENGTHS[1]] * each["factor"] for each in changed if given and _is_whole_yarn(each)]
    if extended and _LENGTHS[0] not in stated and max(extended) > getattr(config, _LENGTHS[0], 0):
        fields[_LENGTHS[0]] = int(max(extended))
    if _LENGTHS[1] in vars(config) and given and _LENGTHS[1] in changed[0]:  # it would outrank the block's
        fields[_LENGTHS[1]] = changed[0][_LENGTHS[1]]
    return fields | {"rope_parameters": blocks}


def _is_whole_yarn(block: dict[str, Any]) -> bool:
    return "yarn" in block["rope_type"] and bool(block.get("factor"))


def _is_by_layer(blocks: dict[str, Any]) -> bool:
    return any(isinstance(each, dict) for each in blocks.values())


def _by_layer(blocks: dict[str, Any], given: dict[str, Any] | None, replaces: bool) -> dict[str, Any]:
    """The new block of each kind of layer that the override reaches, in a model that has one for each."""
    kinds = [kind for kind, block in blocks.items() if isinstance(block, dict)]
    if given and _is_by_layer(given):
        if unknown := [kind for kind, block in given.items() if block and kind not in kinds]:
            raise _useless(
                f"no layer of the kind {unknown[0]} rotates", {"rope_parameters": {kinds[-1]: _YARN}}
            )
        return {kind: block for kind, block in given.items() if block}
    # As in transformers, one block is for the layers that see the whole context.
    if _GLOBAL not in kinds:
        raise _useless(
            "this model has a block for each kind of layer", {"rope_parameters": {kinds[-1]: _YARN}}
        )
    return {_GLOBAL: given or {} if replaces else None}


def _block(
    config: Any,
    old: dict[str, Any],
    new: dict[str, Any] | None,
    loose: dict[str, Any],
    lengths: dict[str, Any],
) -> dict[str, Any]:
    """One whole block. `new` is None if only loose fields were given, and empty to turn scaling off."""
    if new and _is_by_layer(new):
        inner = next(each for each in new.values() if isinstance(each, dict))
        raise _useless("this model has one block for all its layers", {"rope_parameters": inner})
    new_type = new and (new.get("rope_type") or new.get("type"))
    old_type = old.get("rope_type") or old.get("type") or "default"
    # A block with no type amends the checkpoint's. One with a type replaces the checkpoint's scaling.
    amends = new is None or (new and not new_type)
    kept = old if amends else {name: old[name] for name in _KEPT if name in old}
    block = kept | loose | {name: value for name, value in (new or {}).items() if value is not None}
    rope_type = old_type if amends else new_type or "default"
    block["rope_type"] = {"mrope": "default", "su": "longrope"}.get(rope_type, rope_type)
    block.pop("type", None)
    if block["rope_type"] == "default" and block.get("factor", 1) != 1:
        raise _useless("a factor needs a rope_type that scales", {"rope_parameters": _YARN})
    if "factor" in block:
        block["factor"] = float(block["factor"])
    if block.get("rope_theta") is None:
        block["rope_theta"] = vars(config).get("rope_theta") or 10000.0
    if "llama_4_scaling_beta" in block and _LENGTHS[1] in old:  # the scaling of queries needs it
        block.setdefault(_LENGTHS[1], old[_LENGTHS[1]])
    if block["rope_type"] in ("yarn", "llama3", "longrope"):
        trained = lengths.get(_LENGTHS[1]) or old.get(_LENGTHS[1]) or config.max_position_embeddings
        block.setdefault(_LENGTHS[1], trained)
    return block


def _useless(reason: str, example: dict[str, Any]) -> ValueError:
    return ValueError(
        f"--hf-overrides sets a rotation, which would do nothing: {reason}. "
        f"Write it in this form: --hf-overrides '{json.dumps(example)}'."
    )

"""Reads a checkpoint's weights into a reference model, one module at a time."""

import inspect
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from vllm_attn_plugin.blocks.quantisation import InputRounding, Quantisation, Tensors, is_quantised
from vllm_attn_plugin.models.tables import constructed_again

InputRoundings = dict[torch.nn.Module, InputRounding]


class MissingWeightsError(LookupError):
    """The checkpoint lacks a weight of the reference."""


class CheckpointFiles:
    """A checkpoint's tensors, by their names in its files, with quantised layers restored."""

    def __init__(self, folder: Path, quantisation: dict[str, Any] | None, dtype: torch.dtype) -> None:
        self.quantisation, self.dtype = Quantisation(folder, quantisation), dtype
        self._paths = {name: path for path in _weight_files(folder) for name in _names_in(path)}
        self.layers: dict[str, list[str]] = defaultdict(list)  # the last parts of the names under each prefix
        for name in self._paths:
            layer, _, last = name.rpartition(".")
            self.layers[layer].append(last)

    def names(self, layer: str) -> list[str]:
        """The names of what `read` gives."""
        stored = self.layers[layer]
        return [_joined(layer, last) for last in (["weight", "bias"] if is_quantised(stored) else stored)]

    def read(self, layer: str) -> tuple[Tensors, InputRounding | None]:
        stored = {last: self._tensor(_joined(layer, last)) for last in self.layers[layer]}
        if is_quantised(stored):
            tensors, rounding = self.quantisation.restore(layer, stored)
        else:  # as the engine holds them. It keeps small vectors, such as a state's decay, exact
            tensors, rounding = {last: _as_held(each, self.dtype) for last, each in stored.items()}, None
        return {_joined(layer, last): each for last, each in tensors.items()}, rounding

    def _tensor(self, name: str) -> torch.Tensor:
        if (path := self._paths[name]).suffix != ".safetensors":
            return _pickled(path)[name].clone()
        with safe_open(path, "pt") as file:
            return file.get_tensor(name).clone()


class Weights:
    """Loads modules of `model`, which is on the meta device, by transformers' own conversions."""

    def __init__(self, model: Any, files: CheckpointFiles) -> None:
        self.model, self.files = model, files
        self._mapping, known = get_model_conversion_mapping(model), model.state_dict()
        renamings, converters = (
            [each for each in self._mapping if isinstance(each, kind)]
            for kind in (loading.WeightRenaming, loading.WeightConverter)
        )
        self.targets: dict[str, str] = {}  # for each name in the checkpoint, the reference's
        for layer in files.layers:
            for name in files.names(layer):
                renamed = loading.rename_source_key(
                    name, renamings, converters, model.base_model_prefix, known
                )[0]
                self.targets[name] = name if name in known and renamed not in known else renamed

    @contextmanager
    def loaded(self, path: str) -> Iterator[InputRoundings]:
        """Give the module at `path` its weights for the length of the context."""
        module = self.model.get_submodule(path)
        try:
            if any(each.is_meta for each in module.buffers()):
                for name, buffer in constructed_again(module).named_buffers():
                    owner, _, last = name.rpartition(".")
                    setattr(module.get_submodule(owner), last, buffer)
            yield self.load(path)
        finally:
            for owner_module in module.modules():
                for last, each in list(owner_module.named_parameters(recurse=False)):
                    setattr(owner_module, last, torch.nn.Parameter(each.to("meta"), requires_grad=False))

    def load(self, path: str) -> InputRoundings:
        prefix = f"{path}." if path else ""
        wanted = {name for name, target in self.targets.items() if target.startswith(prefix)}
        state: Tensors = {}
        roundings: dict[str, InputRounding] = {}
        for layer in {name.rpartition(".")[0] for name in wanted}:
            tensors, rounding = self.files.read(layer)
            state |= {name: each for name, each in tensors.items() if name in wanted}
            roundings |= (
                {self.targets[f"{layer}.weight"].removesuffix(".weight"): rounding} if rounding else {}
            )
        modules = dict(self.model.named_modules())
        for name in roundings:  # quantisation may bring a bias to a layer that had none
            if getattr(modules.get(name), "bias", ...) is None and f"{name}.bias" in map(
                self.targets.get, state
            ):
                modules[name].bias = torch.nn.Parameter(
                    torch.empty(modules[name].out_features, device="meta")
                )
        self._convert(state)
        if not path:
            self.model.tie_weights()
        missing = [name for name, each in self.model.get_submodule(path).named_parameters() if each.is_meta]
        if missing and path:
            raise MissingWeightsError(f"the checkpoint has no {missing[0]} for it")
        return {modules[name]: rounding for name, rounding in roundings.items() if name in modules}

    def _convert(self, state: Tensors) -> None:
        convert = loading.convert_and_load_state_dict_in_model
        older = {"tp_plan": None} if "tp_plan" in inspect.signature(convert).parameters else {}
        convert(
            self.model, state, LoadStateDictConfig(dtype=torch.float32, weight_mapping=self._mapping), **older
        )


def _weight_files(folder: Path) -> Iterable[Path]:
    for index in folder.glob("*.safetensors.index.json"):
        if not index.name.startswith("consolidated"):  # Mistral's own layout, beside transformers'
            return {folder / name for name in json.loads(index.read_text())["weight_map"].values()}
    safe = [path for path in folder.glob("*.safetensors") if not path.name.startswith("consolidated")]
    return safe or folder.glob("pytorch_model*.bin")


def _names_in(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(_pickled(path))
    with safe_open(path, "pt") as file:
        return file.keys()


def _pickled(path: Path) -> Tensors:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)


def _as_held(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    return (tensor.to(dtype) if tensor.dim() > 1 else tensor).float()


def _joined(layer: str, last: str) -> str:
    return f"{layer}.{last}" if layer else last

"""What a patch declares, and how it comes to be applied."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.machinery import PathFinder
from types import ModuleType

from vllm_attn_plugin.patches.importing import Edit, when_imported
from vllm_attn_plugin.patches.wrapping import PatchError


@dataclass(eq=False)
class Patch:
    name: str
    purpose: str
    # What to do to each of the host's modules. The first is the one that `needed` examines.
    edits: Mapping[str, Edit]
    needed: Callable[[ModuleType], bool] = lambda module: True
    # Given, only these models need the modules to exist: a build may leave out models that it cannot run.
    model_types: tuple[str, ...] = ()
    _active: bool | None = field(default=None, init=False)

    def install(self) -> None:
        """Edit each module as it is imported. Safe to repeat."""
        if not self.model_types:
            for problem in self.lost_modules():
                raise problem
        for name in self.edits:
            when_imported(name, self._edit)

    def lost_modules(self) -> Iterator[PatchError]:
        """No import would ever set this patch off for a module that has moved."""
        for index, name in enumerate(self.edits):
            if not _exists(name) and (index == 0 or self.is_active()):
                yield PatchError(name, "it no longer exists")

    def is_active(self) -> bool:
        """Whether this engine has the fault. Imports the module that has it."""
        if not _exists(name := next(iter(self.edits))):
            return False
        module = import_module(name)
        if self._active is None:  # once the patch is in, the fault no longer shows
            self._active = self.needed(module)
        return self._active

    def _edit(self, module: ModuleType) -> None:
        if self.is_active():
            self.edits[module.__name__](module)


def _exists(name: str) -> bool:
    """Unlike `importlib.util.find_spec`, this imports no package on the way: some of them are models."""
    top, *parts = name.split(".")
    path = getattr(import_module(top), "__path__", None)
    for part in parts:
        if path is None or (spec := PathFinder.find_spec(part, path)) is None:
            return False
        path = spec.submodule_search_locations
    return True

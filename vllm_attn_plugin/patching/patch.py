"""What a patch declares, and how it comes to be applied."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import ModuleType

from vllm_attn_plugin.patching.importing import Edit, when_imported
from vllm_attn_plugin.patching.wrapping import PatchError


@dataclass(eq=False)
class Patch:
    name: str
    _: KW_ONLY
    purpose: str  # what holds with it, in one line
    reason: str  # what happens without it
    scope: str  # the models, platforms and releases that it applies to
    exit: str  # when it can be deleted
    # The edit to make to each module. The first module is the one that `needed` is given.
    edits: Mapping[str, Edit]
    # Whether the module has the fault. If this is None, the patch always applies.
    needed: Callable[[ModuleType], bool] | None = None
    # If set, only these model types need the modules to exist: a build may omit models that it cannot run.
    model_types: tuple[str, ...] = ()
    # Whether VLLM_ATTN_PLUGIN_SKIP applies. False where the plugin cannot run or report without the patch.
    skippable: bool = True
    _active: bool | None = field(default=None, init=False)

    def install(self) -> None:
        """Edit each module as it is imported. Safe to repeat."""
        if not self.model_types:
            for problem in self.lost_modules():
                raise problem
        for name in self.edits:
            when_imported(name, self._edit)

    def lost_modules(self) -> Iterator[PatchError]:
        """An error for each module to edit that no longer exists, since no import would trigger its edit."""
        for index, name in enumerate(self.edits):
            if not _exists(name) and (index == 0 or self.is_active()):
                yield PatchError(name, "it no longer exists")

    def is_active(self) -> bool:
        """Whether the installed package has the fault. Looking for it imports the module that has it."""
        if not _exists(name := next(iter(self.edits))):
            return False
        if self.needed is None:
            return True
        module = import_module(name)
        if self._active is None:  # once the patch is in, the fault no longer shows
            self._active = self.needed(module)
        return self._active

    def _edit(self, module: ModuleType) -> None:
        if self.is_active():
            self.edits[module.__name__](module)


def _exists(name: str) -> bool:
    """Whether module `name` exists. Unlike `find_spec`, this imports no parent package: some are models."""
    if name in sys.modules:
        return True
    top, *parts = name.split(".")
    path = getattr(find_spec(top), "submodule_search_locations", None)
    for part in parts:
        if path is None or (spec := PathFinder.find_spec(part, path)) is None:
            return False
        path = spec.submodule_search_locations
    return True

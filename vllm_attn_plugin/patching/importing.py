"""Acting on another package's module when it is imported, so that loading the plugin imports no model."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Edit = Callable[[ModuleType], None]

_edits: dict[str, list[Edit]] = {}


def when_imported(name: str, edit: Edit) -> None:
    """Call `edit(module)` now if `name` is loaded, or else as it loads. An error then fails the import."""
    if name in sys.modules:
        edit(sys.modules[name])
        return
    if edit not in _edits.setdefault(name, []):
        _edits[name].append(edit)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _edits:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                loader: Any = _EditingLoader(spec.loader)
                spec.loader = loader
                return spec
        return None


class _EditingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for edit in _edits[module.__name__]:
            edit(module)


_FINDER = _Finder()

"""Finding patches, and knowing which this process has installed."""

from importlib import import_module
from pkgutil import iter_modules

from vllm_attn_plugin import settings
from vllm_attn_plugin.patching.patch import Patch

# A patch changes the whole process, so this list does not belong to any one engine.
_installed: dict[str, Patch] = {}


def patches_in(package: str) -> list[Patch]:
    """Each module of a package of patches defines one `PATCH`, and imports no vendor's package at its top."""
    modules = iter_modules(import_module(package).__path__)
    return [import_module(f"{package}.{module.name}").PATCH for module in modules]


def install(*patches: Patch) -> None:
    for patch in patches:
        if patch.skippable and settings.skips(patch.name):
            continue
        patch.install()
        _installed[patch.name] = patch


def installed() -> list[Patch]:
    return list(_installed.values())

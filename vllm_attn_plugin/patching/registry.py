"""Finding patches, and knowing which this process has installed."""

from importlib import import_module

from vllm_attn_plugin import settings
from vllm_attn_plugin.patching.patch import Patch

# A patch changes the whole process, so this list does not belong to any one engine.
_installed: dict[str, Patch] = {}


def patches_in(package: str) -> list[Patch]:
    """The `PATCH` of each module in the package's `ORDER`. Where two wrap one function, the later runs first.

    No such module may import a vendor's package at its top.
    """
    return [import_module(f"{package}.{name}").PATCH for name in import_module(package).ORDER]


def install(*patches: Patch) -> None:
    for patch in patches:
        if patch.skippable and settings.skips(patch.name):
            continue
        patch.install()
        _installed[patch.name] = patch


def installed() -> list[Patch]:
    return list(_installed.values())

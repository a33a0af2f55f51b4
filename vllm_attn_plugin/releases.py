"""Whether an installed engine is newer than any that the plugin was tested with."""

import re
import sys
from importlib import metadata

NEWEST_TESTED = {"vllm": "0.36.0", "vllm-ascend": "0.35.0rc1", "vllm-omni": "0.32.0rc1"}
# The name that lifts what is refused on a newer one.
REFUSAL = "untested_release"


def untested(*packages: str) -> str | None:
    """In words, those of `packages` that are newer. None if there are none."""
    found = [
        f"{package} {version} is newer than {NEWEST_TESTED[package]}, the newest that was tested"
        for package in packages
        if _numbers(version := _installed(package)) > _numbers(NEWEST_TESTED[package])
    ]
    return ", and ".join(found) or None


def notice(*packages: str) -> str | None:
    """What to tell the user once."""
    return (newer := untested(*packages)) and (
        f"{newer}. Rules that no start-up check can prove, such as image spans, are refused. "
        "Look for a newer vllm-attn-plugin."
    )


def _installed(package: str) -> str:
    """A checkout on the import path can be newer than its metadata."""
    versions = [each.version for each in metadata.distributions(name=package)]
    imported = getattr(sys.modules.get(package.replace("-", "_")), "__version__", "")
    return max([*versions, str(imported)], key=_numbers)


def _numbers(version: str) -> tuple[int, ...]:
    """A release's candidates, post-releases and builds for other hardware all count as that release."""
    found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
    return tuple(int(part or 0) for part in found.groups()) if found else ()

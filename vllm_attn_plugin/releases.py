"""Whether an installed engine is newer than any that the plugin was tested with."""

import re
import sys
from importlib import metadata

NEWEST_TESTED = {"vllm": "0.36.0", "vllm-ascend": "0.35.0rc1", "vllm-omni": "0.32.0rc1"}
# The name in `VLLM_ATTN_PLUGIN_SKIP` that lifts the refusals on an untested release.
REFUSAL = "untested_release"


def untested(*packages: str) -> str | None:
    """A clause that names each of `packages` that is newer than its tested release, or None."""
    found = [
        f"{package} {version} is newer than {NEWEST_TESTED[package]}, the newest that was tested"
        for package in packages
        if _numbers(version := _installed(package)) > _numbers(NEWEST_TESTED[package])
    ]
    return ", and ".join(found) or None


def notice(*packages: str) -> str | None:
    """The warning to show if any of `packages` is untested, or None."""
    return (newer := untested(*packages)) and (
        f"{newer}. Rules that no start-up check can prove, such as image spans, are refused. "
        "Look for a newer vllm-attn-plugin."
    )


def _installed(package: str) -> str:
    """The package's version. A checkout on the import path can be newer than its metadata, and then wins."""
    versions = [each.version for each in metadata.distributions(name=package)]
    imported = getattr(sys.modules.get(package.replace("-", "_")), "__version__", "")
    return max([*versions, str(imported)], key=_numbers)


def _numbers(version: str) -> tuple[int, ...]:
    """The major, minor and patch numbers. Suffixes such as `rc1`, `.post1` and `+cpu` are ignored."""
    found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
    return tuple(int(part or 0) for part in found.groups()) if found else ()

"""The installed versions, and whether they fit together. Read from metadata: nothing is imported."""

import platform
import re
from collections.abc import Iterator
from importlib import metadata

PACKAGES = (
    "vllm-attn-plugin",
    "vllm",
    "torch",
    "triton",
    "transformers",
    "vllm-ascend",
    "torch-npu",
    "vllm-xpu-kernels",
    "intel-extension-for-pytorch",
    "vllm-omni",
)
# Each key is built for the same-numbered release of its value, though its metadata does not say so.
IN_STEP_WITH = {
    "vllm-ascend": "vllm",
    "vllm-omni": "vllm",
    "torch-npu": "torch",
    "intel-extension-for-pytorch": "torch",
}


def installed_versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    return {"python": platform.python_version()} | {
        name: each.version for name, each in found.items() if each
    }


def misfits(versions: dict[str, str]) -> Iterator[str]:
    """A warning for each pair of packages whose versions do not fit together.

    They are only hints: builds from source carry meaningless versions, so the engine's API has the last word.
    """
    for package, base in IN_STEP_WITH.items():
        if (
            package in versions
            and base in versions
            and _release(versions[package]) != _release(versions[base])
        ):
            yield (
                f"{package} {versions[package]} is made for {base} {_release(versions[package])}, "
                f"but {base} is {versions[base]}."
            )
    # vllm-ascend pins its own torch, and installs vLLM without the torch that vLLM pins.
    if {"vllm", "torch"} <= versions.keys() and "vllm-ascend" not in versions:
        for requirement in metadata.requires("vllm") or ():
            pin = re.match(r"torch==([\w.]+)", requirement)
            if pin and _release(pin[1]) != _release(versions["torch"]):
                yield f"vllm {versions['vllm']} is made for torch {pin[1]}, but torch is {versions['torch']}."


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])

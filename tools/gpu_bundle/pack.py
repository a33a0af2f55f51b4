"""Bundles vLLM's Python source and this checkout for an x86-64 GPU machine with no network.

Run it with the Python that has vLLM and the plugin:  python tools/gpu_bundle/pack.py FOLDER
"""

import argparse
import shutil
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# Without their compiled halves, these would claim to be available.
LEFT_OUT = ("/third_party/deep_gemm", "/third_party/fmha_sm100", "/third_party/tml_fa4", "flash_attn/cute")
# pip matches these tags exactly.
PLATFORMS = [*(f"manylinux_2_{minor}_x86_64" for minor in range(39, 16, -1)), "manylinux2014_x86_64"]


def source_only(entry):
    is_wanted = entry.isdir() or entry.name.endswith((".py", ".json", ".jinja", ".toml"))
    return entry if is_wanted and not any(part in entry.name for part in ("__pycache__", *LEFT_OUT)) else None


def archive(path, distribution, sources):
    """With the distribution's metadata, which holds its version and entry points."""
    info = next(file for file in metadata.files(distribution) if file.name == "METADATA").locate().parent
    with tarfile.open(path, "w:gz", compresslevel=6) as tar:
        tar.add(info, info.name)
        for source in sources:
            tar.add(source, source.name, filter=source_only)


def download_wheels(folder, python):
    """The versions installed here, built for the other machine."""
    lines = (HERE / "wheels.txt").read_text().splitlines()
    pins = [f"{name}=={metadata.version(name)}" for name in lines if not name.startswith("#")]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}"]
    options += [f"--platform={platform}" for platform in PLATFORMS]
    shutil.rmtree(folder, ignore_errors=True)
    subprocess.check_call([sys.executable, "-m", "pip", "download", *options, f"--dest={folder}", *pins])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="3.12", help="the other machine's version (default: 3.12)")
    parser.add_argument("--checkout-only", action="store_true", help="keep the folder's vLLM and wheels")
    arguments = parser.parse_args()
    (folder := arguments.folder).mkdir(parents=True, exist_ok=True)
    if not arguments.checkout_only:
        archive(folder / "vllm.tar.gz", "vllm", [metadata.distribution("vllm").locate_file("vllm")])
        download_wheels(folder / "wheels", arguments.python)
    ours = [ROOT / name for name in ("vllm_attn_plugin", "tests", "tools", "pyproject.toml")]
    archive(folder / "checkout.tar.gz", "vllm-attn-plugin", ours)
    shutil.copy(HERE / "run.sh", folder)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{size / 2**20:.0f} MiB in {folder}. Copy it over, and there: bash {folder.name}/run.sh")


if __name__ == "__main__":
    main()

#!/bin/sh
# Unpacks Intel's GPU toolchain into one folder, on Debian for x86-64. It needs no card and no root.
# Usage: install.sh FOLDER UV PYTHON
set -eu
mkdir -p "$1"
for program in apt-get dpkg-deb micromamba; do
    command -v "$program" > /dev/null || { echo "Intel's toolchain is installed with $program. Put it on PATH." >&2; exit 2; }
done
tools=$(realpath "$1") uv=$2 python=$3

# Intel's Triton back end. It replaces NVIDIA's, so it gets an environment of its own.
"$uv" venv --quiet --allow-existing --python "$python" "$tools/triton"
"$uv" pip install --quiet --python "$tools/triton" triton-xpu==3.3.0b1 setuptools

# The offline compiler. Only Debian sid's knows Battlemage, and it runs on sid's own C library.
mkdir -p "$tools/apt/lists/partial" "$tools/apt/archives/partial"
: > "$tools/apt/status"
mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | head -n 1)}
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:?apt has no Debian mirror, so set DEBIAN_MIRROR} sid main" \
    > "$tools/apt/sources.list"
private_apt() {
    apt-get -qq -o Dir::State="$tools/apt" -o Dir::State::status="$tools/apt/status" -o Dir::Cache="$tools/apt" \
        -o Dir::Etc::sourcelist="$tools/apt/sources.list" -o Dir::Etc::sourceparts=- "$@"
}
private_apt update
private_apt install --download-only --no-install-recommends --yes intel-ocloc libigc2
for package in "$tools"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$tools/ocloc"
done

# The OpenCL device that runs SPIR-V on a CPU.
micromamba create --quiet --yes --prefix "$tools/opencl" --channel conda-forge intel-opencl-rt=2026.2

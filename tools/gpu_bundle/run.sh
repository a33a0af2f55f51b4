#!/bin/bash
# Unpacks the bundle that this file lies in, and runs a command in its checkout: by default, the GPU tests.
set -eu
bundle=$(cd "$(dirname "$0")" && pwd)
site=$bundle/unpacked/site
checkout=$bundle/unpacked/checkout

if [ ! "$bundle/unpacked/done" -nt "$bundle/checkout.tar.gz" ]; then
    rm -rf "$bundle/unpacked"
    mkdir -p "$site" "$checkout"
    tar -xzf "$bundle/vllm.tar.gz" -C "$site"
    tar -xzf "$bundle/checkout.tar.gz" -C "$checkout"
    python3 -c 'import sys, zipfile
for wheel in sys.argv[2:]: zipfile.ZipFile(wheel).extractall(sys.argv[1])' "$site" "$bundle"/wheels/*.whl
    cp "$checkout/tools/gpu_bundle/compiled_ops.py" "$site/vllm/_C_stable_libtorch.py"
    cp "$checkout/tools/gpu_bundle/no_xgrammar.py" "$site/xgrammar.py"
    # On CUDA, vLLM imports FlashAttention whichever backend serves. Nothing calls it.
    touch "$site/vllm/vllm_flash_attn/_vllm_fa2_C.py" "$bundle/unpacked/done"
    python3 -m compileall -qq -j 0 "$site" >/dev/null 2>&1 || true
fi

unset PYTHONDONTWRITEBYTECODE
export PYTHONPATH=$site:$checkout PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
export VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_USE_DEEP_GEMM=0
cd "$checkout"
[ $# -gt 0 ] || set -- python3 -m pytest -m gpu tests/gpu
exec "$@"

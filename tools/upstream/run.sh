#!/bin/sh
# Runs vLLM's own backend tests on `torch` and both stand-ins. Usage, after `make setup`: run.sh vllm-0.36.0.tar.gz
set -eu
root=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$root/build/upstream"
tar -xzf "${1:?Name the sdist of the installed vLLM}" -C "$root/build/upstream" --strip-components=1 --wildcards '*/tests/v1/attention'
cd "$root/build/upstream"
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_ATTN_PLUGIN_STRICT=1
for kernel in torch ascend xpu; do
    VLLM_ATTN_PLUGIN_BACKEND=$kernel PYTHONPATH="$root/tools/upstream:$root/tests/standins/$kernel" \
        "$root/.venv/bin/python" -m pytest -q -p on_plugin_backend --noconftest -k backend_correctness \
        tests/v1/attention/test_attention_backends.py
done

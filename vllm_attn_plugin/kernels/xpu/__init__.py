"""Intel's fused attention, from vllm-xpu-kernels."""

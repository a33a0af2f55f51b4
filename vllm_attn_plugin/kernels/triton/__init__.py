"""Our own fused kernel, in portable Triton: Intel, NVIDIA and AMD GPUs, and Triton's interpreter."""

"""`vllm-attn bench`: our kernels beside the peers that are present, in one run."""

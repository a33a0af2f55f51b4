"""Our kernels behind vllm-omni's diffusion attention.

Only `choice`, `backend` and the patches know vllm-omni. The rest needs torch alone.
"""

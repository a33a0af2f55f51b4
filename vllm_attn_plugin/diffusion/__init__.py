"""Our kernels behind vllm-omni's diffusion attention.

Only `entry_points`, `choice`, `backend` and `guards` know vllm-omni. The rest needs torch alone.
"""

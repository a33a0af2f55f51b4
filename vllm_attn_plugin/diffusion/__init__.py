"""Our kernels behind vllm-omni's diffusion attention.

`attention`, `custom_op` and all that they import need torch alone. The rest need vllm-omni.
"""

"""Patches to vllm-omni, one to a file."""

ORDER = ("diffusion_backend", "diffusion_guards", "diffusion_padding")

"""Holds no attention operator, but `vllm.platforms.xpu` imports it."""

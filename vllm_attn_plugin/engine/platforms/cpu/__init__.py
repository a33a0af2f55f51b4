"""Runs the official vLLM wheel, which has no CPU kernels, on a host with no accelerator."""

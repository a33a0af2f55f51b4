"""Runs the official vLLM wheel, which has no CPU kernels, on a machine with no accelerator."""

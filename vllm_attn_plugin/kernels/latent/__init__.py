"""The kernels of latent attention, whose rule is in `visibility/latent.py`."""

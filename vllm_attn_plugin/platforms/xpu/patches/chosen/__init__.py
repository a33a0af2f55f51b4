"""Changes to vLLM on an XPU that start-up makes only once it has chosen them, on the card."""

ORDER = ("xpu_latent_kernel",)

"""Tiled torch SDPA. It runs on any device and does everything, so every fallback ends here."""

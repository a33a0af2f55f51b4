"""Compares what the built model does with positions with its reference, and mends it."""

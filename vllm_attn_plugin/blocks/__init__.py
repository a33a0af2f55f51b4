"""The block comparison: each attention block of the engine against the reference's, on the same input."""

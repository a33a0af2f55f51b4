"""The paged varlen operator of Intel Extension for PyTorch, whose last release is for torch 2.8."""

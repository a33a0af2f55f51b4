"""Ascend NPUs, through torch-npu's fused operators."""

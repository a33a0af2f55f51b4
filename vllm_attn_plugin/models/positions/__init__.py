"""What a layer does with positions: a description, and how to measure one."""

"""Cases and checks that hold every kernel to the dense reference."""

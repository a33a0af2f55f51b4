"""Holding kernels to the dense reference: the conformance cases, the key probe and the self-check."""

"""Tests of attention against the dense reference: conformance cases, rule checks and the self-check."""

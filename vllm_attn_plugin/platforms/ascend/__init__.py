"""Ascend NPUs: we attach to vllm-ascend's platform, and take only its dense attention layers."""

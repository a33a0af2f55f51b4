"""Ascend NPUs: we attach to vllm-ascend's platform, and mend or replace only its dense attention layers."""

"""What differs between the platforms that vLLM runs on."""

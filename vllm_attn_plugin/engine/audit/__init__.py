"""The audit: compares the attention that the model asks for with what vLLM builds."""

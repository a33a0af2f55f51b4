"""What the model asks for, against what vLLM builds."""

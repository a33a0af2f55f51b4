"""What a model asks of its attention layers. It needs no vLLM."""

"""Which backend serves each layer, and what is refused."""

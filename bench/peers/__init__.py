"""Other samplers, from logits to tokens. Each is loaded from its installed package when a benchmark runs."""

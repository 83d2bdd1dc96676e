"""Arithmetic for a model's forward pass on a CPU, in which a row's result depends on that row alone."""

# Runs record it. It is no part of the stream, and it goes up with any change to a logit's bits.
ARITHMETIC = 1

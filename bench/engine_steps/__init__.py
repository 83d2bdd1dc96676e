"""Each module has `steps(params, vocab)`, which lends an engine's own sampling step and the integration's."""

OFFSET = 16  # the length of every request so far

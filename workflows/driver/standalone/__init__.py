"""`generate` and `evaluate` on any models, outside the chain of a run."""

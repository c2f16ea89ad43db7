"""The chain from clips to a gated student. Its public surface is the commands and keys in docs/."""

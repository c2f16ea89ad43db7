"""Per-layer precision features and the activation trace."""

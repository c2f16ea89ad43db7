"""A small Wan pipeline, built with no download."""

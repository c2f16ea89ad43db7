"""A small Kandinsky 5 pipeline, built with no download."""

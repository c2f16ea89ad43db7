"""A family for tests that shares nothing with Kandinsky: per-channel scaling, and an image in its condition."""

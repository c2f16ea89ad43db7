"""Kandinsky 5 text-to-video, on diffusers' own classes."""

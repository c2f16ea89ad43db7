"""Kandinsky 5 text-to-video, on the stock diffusers classes."""

"""Kandinsky 5 image-to-video: the same transformer, with the image's latent in its first frame."""

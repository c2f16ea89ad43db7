"""Wan image-to-video, which has two forms.

TI2V-5B keeps the image's latent in its first frame, at timestep 0. The 14B models of Wan 2.1 get the image in channels
of their own, and as CLIP's tokens, and make the first frame themselves.
"""

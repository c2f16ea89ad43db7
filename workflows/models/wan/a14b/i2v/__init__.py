"""Wan 2.2 A14B from an image, which comes in channels of its own. It has no image encoder."""

"""From pixels to numbers. Nothing here decides whether a number is too large."""

"""The sizes that the kernels and their callers share."""

BLOCK = 8  # side in pixels of the cells that statistics are kept for
ZONES = 3  # displacement is measured on a ZONES x ZONES grid
TAPS = 11  # SSIM's Gaussian window
STRIP = 256  # columns of SSIM computed at a time
PITCH = STRIP + 16  # floats in a row of a strip: room for the window, and a whole number of cache lines

"""The end of a run: its golden, its verdict and its report."""

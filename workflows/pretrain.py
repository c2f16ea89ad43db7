"""Stage 1: train the teacher by flow matching, and export it."""

import sys

from workflows.cli import main

STAGES = ("base", "pretrain")

if __name__ == "__main__":
    sys.exit(main(__doc__, STAGES))

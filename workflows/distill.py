"""Stage 2: distil the teacher into a few-step student with DMD2."""

import sys

from workflows.cli import main

STAGES = ("distill",)

if __name__ == "__main__":
    sys.exit(main(__doc__, STAGES))

"""Compare the teacher, the few-step teacher and the student."""

import sys

from workflows.cli import main

STAGES = ("evaluate",)

if __name__ == "__main__":
    sys.exit(main(__doc__, STAGES))

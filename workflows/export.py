"""Export a stage-2 checkpoint as a diffusers pipeline."""

import sys

from workflows.cli import main

STAGES = ("export",)

if __name__ == "__main__":
    sys.exit(main(__doc__, STAGES))

"""Sample the exported student."""

import sys

from workflows.cli import main

STAGES = ("generate",)

if __name__ == "__main__":
    sys.exit(main(__doc__, STAGES))

"""Encode a folder of clips and captions as Parquet."""

import sys

from workflows.cli import main

STAGES = ("base", "preprocess")

if __name__ == "__main__":
    sys.exit(main(__doc__, STAGES))

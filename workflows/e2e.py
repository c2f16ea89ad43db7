"""The whole chain: clips in, a judged few-step student out."""

import sys

from workflows.cli import main

STAGES = ("base", "preprocess", "pretrain", "distill", "export", "generate", "evaluate")

if __name__ == "__main__":
    sys.exit(main(__doc__, STAGES, judged=True))

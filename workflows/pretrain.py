"""Stage 1: train the teacher by flow matching, and export it."""

from workflows.driver.cli import main

if __name__ == "__main__":
    raise SystemExit(main("pretrain", __doc__))

"""Stage 2: distil the teacher into a few-step student with DMD2."""

from workflows.driver.cli import main

if __name__ == "__main__":
    raise SystemExit(main("distill", __doc__))

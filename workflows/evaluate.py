"""Compare the teacher, the few-step teacher and the student."""

from workflows.driver.cli import main

if __name__ == "__main__":
    raise SystemExit(main("evaluate", __doc__))

"""Compare a run's student with its teacher, or any students with any teacher."""

from workflows.driver.cli import main

if __name__ == "__main__":
    raise SystemExit(main("evaluate", __doc__))

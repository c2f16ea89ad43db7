"""Sample a run's exported student, or any model at many prompts and seeds."""

from workflows.driver.cli import main

if __name__ == "__main__":
    raise SystemExit(main("generate", __doc__))

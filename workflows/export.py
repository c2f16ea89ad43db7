"""Export a stage-2 checkpoint as a diffusers pipeline."""

from workflows.driver.cli import main

if __name__ == "__main__":
    raise SystemExit(main("export", __doc__))

"""Sample the exported student."""

from workflows.driver.cli import main

if __name__ == "__main__":
    raise SystemExit(main("generate", __doc__))

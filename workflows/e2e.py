"""The whole chain: clips in, a judged few-step student out."""

from workflows.driver.cli import main

if __name__ == "__main__":
    raise SystemExit(main("e2e", __doc__))

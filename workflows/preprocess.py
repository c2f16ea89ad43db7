"""Encode a folder of clips and captions as Parquet."""

from workflows.driver.cli import main

if __name__ == "__main__":
    raise SystemExit(main("preprocess", __doc__))

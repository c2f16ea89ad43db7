"""The test that any model family can run."""

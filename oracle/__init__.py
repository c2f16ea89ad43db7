"""A snapshot test for video generators."""

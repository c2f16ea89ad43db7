"""One function per stage, from files to files."""

"""Everything that can be refused is refused here, before any file changes."""

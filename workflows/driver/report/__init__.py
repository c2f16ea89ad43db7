"""What a person reads at the end of a command: its page, and its last lines."""

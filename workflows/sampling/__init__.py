"""From the name of a model to its videos. Every command that samples a finished model comes through here."""

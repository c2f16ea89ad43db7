"""The keys of a run, how they are composed, and the rules between them."""

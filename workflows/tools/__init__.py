"""Commands that examine a model, and train none to keep."""

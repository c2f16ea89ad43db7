"""One set of clips against another that shares only its prompts."""

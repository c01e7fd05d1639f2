"""From a user's files to static rows of tokens."""

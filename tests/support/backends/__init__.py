"""Database backends such as projects write for themselves."""

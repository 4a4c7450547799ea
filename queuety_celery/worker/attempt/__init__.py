"""One call of the project's code, and all that surrounds it."""

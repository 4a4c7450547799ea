"""State, items and outputs: how they become text, where that text is kept, and how it is read back."""

"""What an exception means for its branch, and who is told of it."""

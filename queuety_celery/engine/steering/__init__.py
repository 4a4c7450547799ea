"""What callers, and other runs, ask of a run: to pause, cancel, retry or change it."""

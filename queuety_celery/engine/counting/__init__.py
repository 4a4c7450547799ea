"""Turning what slots have reported into rows and counters, each outcome once."""

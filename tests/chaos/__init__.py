"""Mixed workflows under seeded faults, on a broker and a database of their own: `python -m tests.chaos`."""

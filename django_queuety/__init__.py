"""The Django app that stores workflow runs, with their admin, commands and test helpers."""

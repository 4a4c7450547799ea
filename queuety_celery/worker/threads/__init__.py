"""A process's background threads. They never call the project's code, and never wait for a run's lock."""

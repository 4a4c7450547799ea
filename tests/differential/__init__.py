"""Random work on real workers, beside a reference that shares no code with the engine."""

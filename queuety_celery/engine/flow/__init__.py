"""A run's way from step to step, and its way out when it fails or is cancelled."""

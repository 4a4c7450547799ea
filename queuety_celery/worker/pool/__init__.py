"""Living in a Celery worker's pool: its signals, its limits, and what its processes tell each other."""

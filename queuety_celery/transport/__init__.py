"""What goes out through Celery: messages to the broker, and entries in the result backend."""

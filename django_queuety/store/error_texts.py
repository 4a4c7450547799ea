"""Each run's different errors, in the form in which the admin searches them."""

from queuety_celery.values.refs import digest

LENGTH = 500


def searchable(error_type: str, message: str) -> tuple[str, str]:
    """A digest and the text. It is in lower case already, since a search that must lower each row is far slower."""
    text = f"{error_type}: {message}".lower()[:LENGTH]
    return digest(text), text

"""Reading the site's services from environment variables."""

import os
from importlib import import_module
from importlib.util import find_spec
from urllib.parse import unquote, urlsplit

import kombu

_ENGINES = {"postgres": "postgresql", "postgresql": "postgresql", "mariadb": "mysql", "mysql": "mysql"}


def database_settings(url: str) -> dict:
    """An entry for DATABASES from postgres://, mariadb:// or sqlite:///path."""
    parts = urlsplit(url)
    name = unquote(parts.path[1:])
    if parts.scheme == "sqlite":
        options = {"transaction_mode": "IMMEDIATE", "timeout": 20, "init_command": "PRAGMA journal_mode=WAL"}
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": name, "OPTIONS": options}
    if parts.scheme not in _ENGINES:
        raise ValueError(f"DATABASE_URL must start with postgres://, mariadb:// or sqlite:///, not {parts.scheme!r}.")
    return {
        "ENGINE": f"django.db.backends.{_ENGINES[parts.scheme]}",
        "NAME": name,
        "USER": unquote(parts.username or ""),
        "PASSWORD": unquote(parts.password or ""),
        "HOST": parts.hostname or "",
        "PORT": parts.port or "",
    }


def service_url(name: str) -> str:
    """Where tests and benchmarks find a server: TEST_POSTGRES_URL and so on, or its usual place on this machine."""
    defaults = {
        "postgres": "postgres://127.0.0.1:5432/postgres",
        "mariadb": "mariadb://root@127.0.0.1:3306/mysql",
        "redis": "redis://127.0.0.1:6379/0",
        "rabbitmq": "amqp://guest:guest@127.0.0.1:5672//",
    }
    return os.environ.get(f"TEST_{name.upper()}_URL", defaults[name])


def why_unavailable(name: str) -> str | None:
    """None if the server answers and its driver is installed."""
    driver = {"postgres": "psycopg", "mariadb": "MySQLdb", "redis": "redis", "rabbitmq": "amqp"}[name]
    if not find_spec(driver):
        return f"{name} needs the {driver} package"
    url = urlsplit(service_url(name))
    try:
        if url.scheme in _ENGINES:
            # Any server may listen there; what matters is that it lets us in.
            login = {"host": url.hostname, "port": url.port, "user": url.username, "password": url.password}
            database = {"dbname" if driver == "psycopg" else "database": url.path[1:]}
            given = {key: unquote(value) if isinstance(value, str) else value for key, value in login.items() if value}
            import_module(driver).connect(**given, **database, connect_timeout=3).close()
        else:
            with kombu.Connection(url.geturl(), connect_timeout=3) as connection:
                connection.ensure_connection(max_retries=0)
    except Exception as error:
        return f"no {name} server at {url.hostname}:{url.port} ({type(error).__name__}); set TEST_{name.upper()}_URL"
    return None

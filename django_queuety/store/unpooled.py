"""Opening real connections, in projects whose backend would borrow and return them."""

from django.db.backends.base.base import BaseDatabaseWrapper

# What a pooling backend overrides in order to lend its connections.
_LENDING = ("get_new_connection", "pool", "close", "_close", "_set_autocommit")


def _is_pool(cls: type) -> bool:
    """The name tells it from a backend that opens and closes something else with each connection, such as a tunnel."""
    name, defined = f"{cls.__module__}.{cls.__name__}".lower(), vars(cls).keys()
    return "pool" in name and "get_new_connection" in defined and not defined.isdisjoint({"close", "_close"})


def pooling_classes(backend: type) -> list[type]:
    """Those of a backend's classes that belong to a pooling package. Django's own pool is only an option."""
    packages = {cls.__module__.partition(".")[0] for cls in backend.__mro__ if _is_pool(cls)}
    return [cls for cls in backend.__mro__ if cls.__module__.partition(".")[0] in packages]


def without_pool(backend: type[BaseDatabaseWrapper]) -> type[BaseDatabaseWrapper]:
    """The backend with all that its other classes add, such as credentials, tenants or PostGIS."""
    if not (pooling := pooling_classes(backend)):
        return backend
    first, order = pooling[0], backend.__mro__
    below = [cls for cls in order[order.index(first) :] if cls not in pooling]
    plain = {name: vars(cls)[name] for cls in reversed(below) for name in _LENDING if name in vars(cls)}
    # It comes just before the pool's classes, so that is where a subclass's super() arrives.
    bypass = type(backend.__name__, (first,), plain)
    return bypass if backend is first else type(backend.__name__, (backend, bypass), {})

"""The one store: all of the engine's SQL. It is raw because building a query in the ORM costs more than running it."""

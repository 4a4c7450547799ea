from datetime import UTC, datetime
from typing import Any

from django.db import models
from django.db.models.expressions import Col

from queuety_celery.records import tracebacks

from .databases import database_of


class InstantField(models.Field):
    """An aware datetime, stored as seconds since 1970 so that no time zone setting can shift a timer."""

    def get_internal_type(self) -> str:
        return "FloatField"

    def from_db_value(self, value: float | None, *_: object) -> datetime | None:
        return None if value is None else datetime.fromtimestamp(value, UTC)

    def to_python(self, value: Any) -> Any:
        return datetime.fromisoformat(value) if isinstance(value, str) else value

    def get_prep_value(self, value: Any) -> Any:
        value = self.to_python(value)
        return value.timestamp() if isinstance(value, datetime) else value


class _TracebackColumn(Col):
    """Selects an attempt's messages together with their template, so that lookups search both."""

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        quote = connection.ops.quote_name
        column, _ = super().as_sql(compiler, connection)
        table = column.rpartition(".")[0] or quote(self.target.model._meta.db_table)
        template = (
            f"SELECT page.{quote('text')} FROM queuety_run owner_run JOIN queuety_value page "
            f"ON page.run_id = COALESCE(owner_run.root_id, owner_run.id) WHERE owner_run.id = {table}.run_id "
            f"AND page.digest = SUBSTR({column}, 2, {tracebacks.DIGEST_LENGTH})"
        )
        shared = f"'{tracebacks.SHARED}'"
        messages = f"SUBSTR({column}, {tracebacks.DIGEST_LENGTH + 2})"
        parts = [
            *(shared, f"COALESCE(({template}), '')"),
            *(shared, f"REPLACE({messages}, '{tracebacks.ERROR_MESSAGE}', {table}.error_message)"),
        ]
        whole = database_of(connection).concatenation(parts)
        return f"(CASE WHEN SUBSTR({column}, 1, 1) = {shared} THEN {whole} ELSE {column} END)", ()


class TracebackField(models.TextField):
    """Reads as a whole traceback, whether the row holds one or refers to a template that it shares."""

    def get_col(self, alias: str, output_field: Any = None) -> Col:
        return _TracebackColumn(alias, self, output_field)

    def from_db_value(self, value: str | None, *_: object) -> str | None:
        return value and tracebacks.from_selected(value)

import pytest

from django_queuety.databases import MySQL, PostgreSQL, SQLite
from django_queuety.session_effects import is_plain


@pytest.mark.parametrize(
    "sql",
    [
        "--\nSET a =\nselect",
        "SELECT 1; -- a; select\nSET a = 1",
        "/* /* */ SELECT */ SET a = 1",
        "SELECT 1 INTO /* a comment */ TEMP a",
        "SET local.name = 1",
        "EXPLAIN ANALYZE CREATE TEMP TABLE a AS SELECT 1",
        "a statement that a later version adds",
    ],
)
@pytest.mark.parametrize("database", [PostgreSQL, MySQL, SQLite])
def test_what_is_hidden_or_unknown_is_not_plain(sql, database):
    assert not is_plain(sql, database)


@pytest.mark.parametrize("sql", ["SET LOCAL a = 1", "LOCK TABLE a", "BEGIN", "SELECT f(@a := 1)"])
def test_the_same_words_last_longer_on_mariadb(sql):
    assert is_plain(sql, PostgreSQL)
    assert not is_plain(sql, MySQL)


@pytest.mark.parametrize(
    "sql", ["(SELECT 1) UNION (SELECT 2);\n", "/* why */ -- and how\n update a set b = 1", "INSERT INTO temperature"]
)
@pytest.mark.parametrize("database", [PostgreSQL, MySQL, SQLite])
def test_ordinary_statements_are_plain(sql, database):
    assert is_plain(sql, database)

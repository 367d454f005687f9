"""One connection, in autocommit mode, with short ways to ask things of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import psycopg

if TYPE_CHECKING:
    from .cluster import Cluster

Parameters = Sequence[Any] | Mapping[str, Any] | None


class Database:
    def __init__(self, cluster: Cluster, name: str, user: str = "postgres") -> None:
        self.cluster = cluster
        self.name = name
        self.connection = psycopg.connect(cluster.conninfo(name, user), autocommit=True, prepare_threshold=None)
        self.others: list[Database] = []

    def connect(self, user: str = "postgres") -> Database:
        """Another connection to this database, closed with this one."""
        self.others.append(Database(self.cluster, self.name, user))
        return self.others[-1]

    def close(self) -> None:
        for other in self.others:
            other.close()
        self.connection.close()

    def run(self, sql: str, parameters: Parameters = None) -> None:
        self.connection.execute(sql, parameters)

    def rows(self, sql: str, parameters: Parameters = None) -> list[tuple[Any, ...]]:
        return self.connection.execute(sql, parameters).fetchall()

    def row(self, sql: str, parameters: Parameters = None) -> tuple[Any, ...]:
        (row,) = self.rows(sql, parameters)
        return row

    def value(self, sql: str, parameters: Parameters = None) -> Any:
        (value,) = self.row(sql, parameters)
        return value

    def column(self, sql: str, parameters: Parameters = None) -> list[Any]:
        return [value for (value,) in self.rows(sql, parameters)]

    def plan(self, sql: str, options: str = "COSTS OFF") -> str:
        return "\n".join(self.column(f"EXPLAIN ({options}) {sql}"))

    def fails(self, sqlstate: str, sql: str, parameters: Parameters = None, says: str = "") -> str:
        """Asserts that `sql` raises `sqlstate`, with `says` in its message, detail or hint. Returns that text."""
        try:
            self.run(sql, parameters)
        except psycopg.Error as error:
            text = str(error)
            assert error.sqlstate == sqlstate, f"expected {sqlstate}, got {error.sqlstate}: {text}"
            assert says in text, f"expected {says!r} in: {text}"
            return text
        raise AssertionError(f"expected {sqlstate} from: {sql}")

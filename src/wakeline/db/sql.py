"""Expressions for building statements that work on both SQLite and PostgreSQL."""

from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Select, Text, bindparam, literal_column
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


class _InList(FunctionElement[bool]):
    inherit_cache = True


@compiles(_InList)
def _compile_in_list(element: _InList, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    sql_type = next(iter(element.clauses)).type.compile(compiler.dialect)
    return f"{column} = ANY (ARRAY(SELECT CAST(json_array_elements_text(CAST({values} AS json)) AS {sql_type})))"


def build_in_list(column: ColumnElement[Any], parameter_name: str) -> ColumnElement[bool]:
    """Returns `column IN (...)` as one statement for any number of values. Bind them with `encode_list`."""
    return _InList(column, bindparam(parameter_name))


class _InSubquery(FunctionElement[bool]):
    inherit_cache = True


@compiles(_InSubquery)
def _compile_in_subquery(element: _InSubquery, compiler: SQLCompiler, **options: Any) -> str:
    column, subquery = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN {subquery}" if compiler.dialect.name == "sqlite" else f"{column} = ANY (ARRAY{subquery})"


def build_in_subquery(column: ColumnElement[Any], subquery: Select[Any]) -> ColumnElement[bool]:
    """Returns `column IN (subquery)` for a few rows, which PostgreSQL then looks up by index instead of joining."""
    return _InSubquery(column, subquery.correlate(None).scalar_subquery())


def encode_list(values: Iterable[str | int]) -> str:
    return msgspec.json.encode(list(values)).decode()


def bypass_index(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Returns an expression equal to `column`, for which the planner uses no index.

    SQLite has no statistics here, and PostgreSQL's statistics miss rare values, so both would pick wrong indexes.
    """
    return column + literal_column("''" if isinstance(column.type, Text) else "0", column.type)


def add_paging(statement: Select[Any]) -> Select[Any]:
    """Adds the parameters `limit` and `offset` to `statement`."""
    return statement.limit(bindparam("limit")).offset(bindparam("offset"))

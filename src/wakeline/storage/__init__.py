"""All SQL and every transaction.

A function whose first parameter is `tx` is an operation: callers pass it to `Database.read` or `Database.write`. If a
requested record does not exist, a `find_` function returns None, and a `get_` function raises `NotFoundError`.
"""

"""Runs in DBOS's virtual environment, and prints each workflow's durations in seconds as JSON."""

import json
import sqlite3
import sys
import time
from collections.abc import Callable
from http.client import HTTPConnection

from dbos import DBOS

database, items, rounds, port = sys.argv[1], *map(int, sys.argv[2:])
connection = HTTPConnection("127.0.0.1", port)
sqlite3.connect(database).execute("PRAGMA journal_mode = WAL").connection.close()
DBOS(
    config={"name": "steps", "system_database_url": f"sqlite:///{database}", "log_level": "ERROR", "enable_otlp": False}
)


@DBOS.step()
def increment(value: int) -> int:
    return value + 1


@DBOS.step()
def post_increment(value: int) -> int:
    connection.request("POST", "/increment", json.dumps(value).encode(), {"Content-Type": "application/json"})
    return int(json.load(connection.getresponse()))


@DBOS.workflow()
def side_effect_chain() -> int:
    value = 0
    for _ in range(items):
        value = post_increment(value)
    return value


@DBOS.workflow()
def chain() -> int:
    value = 0
    for _ in range(items):
        value = increment(value)
    return value


@DBOS.workflow()
def one_item(item: int) -> int:
    return increment(increment(increment(item)))


@DBOS.workflow()
def batch_in_one_workflow() -> int:
    return [increment(increment(increment(item))) for item in range(items)][-1]


@DBOS.workflow()
def batch_of_workflows() -> int:
    return [one_item(item) for item in range(items)][-1]


def time_workflow(workflow: Callable[[], int], expected: int) -> float:
    start = time.perf_counter()
    if workflow() != expected:
        raise RuntimeError(f"{workflow.__name__} did not return {expected}")
    return time.perf_counter() - start


DBOS.launch()
cases = [
    (side_effect_chain, items),
    (chain, items),
    (batch_in_one_workflow, items + 2),
    (batch_of_workflows, items + 2),
]
print(json.dumps({case[0].__name__: [time_workflow(*case) for _ in range(rounds)] for case in cases}))
DBOS.destroy()

"""Assertions for any response, and for any record that was accepted."""

import re

from tests.support.server import PROVIDER_KEY

_VIEWS = ("", "/trace", "/logs", "/trace-snapshot", *(f"/export?format={to}" for to in ("json", "markdown", "atif")))
_REDACTED_VIEWS = ("/trace", "/logs", "/trace-snapshot")


def check_accepted(response):
    """Returns whether the request succeeded. Asserts that an error is a 4xx with a code and a message."""
    assert response.status_code < 500, response.text
    if response.status_code >= 400:
        error = response.json()["error"]
        assert re.fullmatch("[a-z_]+", error["code"]) and error["message"] and PROVIDER_KEY not in response.text
    return response.status_code < 400


def assert_readable(user, id):
    for view in _VIEWS:
        response = user.http.get(f"/executions/{id}{view}")
        assert check_accepted(response) or response.json()["error"]["code"] == "not_a_turn", (view, response.text)
        assert view not in _REDACTED_VIEWS or PROVIDER_KEY not in response.text, view
        assert "markdown" in view or response.json()
    assert user.http.get("/executions", params={"limit": 3, "q": "a"}).status_code == 200

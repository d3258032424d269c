"""The `http` node."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from wakeline.workflows.expressions.fields import CompiledField, Json, Scope
from wakeline.workflows.nodes.base import DataField, Node, TextField, compile_as, require_pattern
from wakeline.workflows.nodes.execution import NodeTry
from wakeline.workflows.nodes.http_client import RequestRejected, send_request
from wakeline.workflows.nodes.values import PreparedValue

_HeaderName = Annotated[str, require_pattern(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+", "the name of a header")]
_Method = Annotated[
    Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"],
    BeforeValidator(lambda method: method.upper() if isinstance(method, str) else method),
]


class HttpNode(Node, title="HTTP"):
    """One request. Its output is {status, headers, body, json}."""

    output_names = ("status", "headers", "body", "json")
    secret_fields = ("headers",)
    verbatim_fields = ("headers.*",)
    has_side_effect = True

    type: Literal["http"]
    url: Annotated[CompiledField, compile_as("url", "string")]
    method: _Method | None = Field(None, description="POST with json, and otherwise GET.")
    headers: dict[_HeaderName, TextField] = Field(default_factory=dict)
    body: DataField | None = Field(None, alias="json")

    @property
    def resolved_method(self) -> str:
        return self.method or ("POST" if self.body else "GET")

    @property
    def is_repeatable(self) -> bool:
        # The other methods are idempotent by RFC 9110, section 9.2.2.
        return self.idempotent or self.resolved_method not in ("POST", "PATCH")

    @property
    def is_invalidated_by_upstream(self) -> bool:
        return self.is_repeatable

    def resolve_inputs(self, scope: Scope) -> Json:
        return {
            "url": self.url(scope),
            "method": self.resolved_method,
            "headers": {name: field(scope) for name, field in self.headers.items()},
            "json": self.body and self.body(scope),
        }

    async def execute(self, node_try: NodeTry) -> PreparedValue:
        inputs, host = await node_try.resolve_with_secrets(self.resolve_inputs), node_try.host
        # Any request is repeatable until it has a connection.
        before_send = None if self.is_repeatable else node_try.commit_effect_start
        return await node_try.run_side_effect(
            lambda: send_request(inputs, host.workspace.config, before_send, host.cpu_queue),
            is_repeatable=True,
            commits_start=before_send is not None,
            is_result=lambda error: isinstance(error, RequestRejected),
        )

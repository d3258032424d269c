"""The ASGI application."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic import TypeAdapter
from starlette.routing import Route

from wakeline.api_models.streaming import ClientMessage, Frame
from wakeline.bootstrap import Services
from wakeline.server.errors import register_error_handlers
from wakeline.server.guard import SecurityHeadersMiddleware
from wakeline.server.mcp.endpoint import McpEndpoint
from wakeline.server.routes import (
    auth,
    executions,
    health,
    imports,
    otlp,
    reports,
    runs,
    sessions,
    streaming,
    turns,
    workflows,
)
from wakeline.server.web_ui import mount_web_ui


class WakelineApp(FastAPI):
    """The FastAPI application, with a complete OpenAPI document."""

    def openapi(self) -> dict[str, Any]:
        """Adds what FastAPI cannot infer: the bearer scheme, and the schemas of the WebSocket messages."""
        document = super().openapi()
        document["components"]["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"apiKey": []}]
        schemas, ref_template = document["components"]["schemas"], "#/components/schemas/{model}"
        client_schema = TypeAdapter(ClientMessage).json_schema(ref_template=ref_template)
        frame_schema = TypeAdapter(Frame).json_schema(ref_template=ref_template, mode="serialization")
        for name, schema in {"ClientMessage": client_schema, "Frame": frame_schema}.items():
            for component_name, definition in {**schema.pop("$defs"), name: schema}.items():
                schemas.setdefault(component_name, definition)
        return document


def create_app(services: Services | None = None) -> WakelineApp:
    """Builds the application. Without `services` it can only generate its OpenAPI document."""
    app = WakelineApp(
        title="Wakeline",
        version=version("wakeline"),
        # FastAPI's documentation pages load third-party scripts.
        docs_url=None,
        redoc_url=None,
        # FastAPI's own telemetry would export unredacted exception messages.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.services = services
    register_error_handlers(app)
    app.add_middleware(SecurityHeadersMiddleware)
    for resource in (auth, turns, sessions):
        app.include_router(resource.router)
    # /executions/active and /executions/history must match before /executions/{id}.
    app.include_router(executions.list_router)
    for resource in (executions, imports, streaming, runs, workflows, otlp, reports, health):
        app.include_router(resource.router)
    app.include_router(executions.archive_router)

    app.router.routes.append(Route("/mcp", McpEndpoint()))
    mount_web_ui(app)
    return app

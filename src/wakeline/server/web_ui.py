"""Serves the web UI's static files. They contain no user data, so they need no authentication."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse, RedirectResponse
from starlette.middleware.gzip import GZipMiddleware
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_NOT_BUILT_MESSAGE = (
    "This copy of Wakeline was installed without Node.js, so it has no web UI. The API and the CLI work.\n"
    "To get the web UI, install Node.js 20.19 or later with npm, and then install Wakeline again.\n"
)
# Model output is untrusted, so a page may run, load and connect to nothing but this server.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; font-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}


class _ImmutableAssets(StaticFiles):
    """Serves assets with permanent caching, which is safe because each file name contains its content hash."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS | {"Cache-Control": "public, max-age=31536000, immutable"})
        return response


async def _serve_index(request: Request) -> Response:
    if not (index := _STATIC_DIRECTORY / "index.html").exists():
        return PlainTextResponse(_NOT_BUILT_MESSAGE, 503)
    return FileResponse(index, headers=_HEADERS | {"Cache-Control": "no-cache"})


async def _redirect_to_app(request: Request) -> Response:
    return RedirectResponse("/app/")


def mount_web_ui(app: FastAPI) -> None:
    """Mounts the web UI under /app, because the API uses the top-level paths."""
    if _STATIC_DIRECTORY.exists():
        assets = _ImmutableAssets(directory=_STATIC_DIRECTORY / "assets", check_dir=False)
        app.mount("/app/assets", GZipMiddleware(assets, compresslevel=4))
    app.add_route("/", _redirect_to_app, include_in_schema=False)
    for path in ("/sign-in", "/app/{page:path}"):
        app.add_route(path, _serve_index, include_in_schema=False)

"""This module serves the playground at `/web`: static files that talk to `/ws` like any other client.

They hold no secret, so a server may show them without a token.
"""

from pathlib import Path

import jinja2
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

_STATIC = Path(__file__).with_name("static")
_TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(_STATIC), autoescape=True)
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'self' https://huggingface.co",  # A Space shows its app in a frame.
    "require-trusted-types-for 'script'",  # With no policy allowed, the browser refuses to parse any text as HTML.
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def playground_routes() -> list[Route]:
    """Make the routes of the REPL's playground at `/web`."""
    return _page_routes("repl.html")


def schema_playground_routes() -> list[Route]:
    """Make the routes of a playground at `/web` that builds its form from the action's schema at `/schema`."""
    return _page_routes("schema.html")


def _page_routes(page: str) -> list[Route]:
    """Serve a page and the assets. Its links are relative, so it works behind a proxy's path prefix."""

    async def send_page(_: Request) -> Response:
        return HTMLResponse(_TEMPLATES.get_template(page).render(), headers=_HEADERS)

    return [
        Route("/web", send_page, include_in_schema=False),
        Route("/web/", _without_slash, include_in_schema=False),
        *(_asset_route(path) for path in sorted(_STATIC.iterdir()) if path.suffix in _MEDIA_TYPES),
    ]


def _asset_route(path: Path) -> Route:
    async def send_file(_: Request) -> Response:
        return FileResponse(path, headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    return Route(f"/web/{path.name}", send_file, include_in_schema=False)


async def _without_slash(_: Request) -> Response:
    return RedirectResponse("../web")

"""This module serves the playground at `/web`: static files that talk to `/ws` like any other client.

They hold no secret, so a server may show them without a token.
"""

from pathlib import Path

import jinja2
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from rlmenv.types import REPLAction

_STATIC = Path(__file__).with_name("static")
_SHARED = Path(__file__).parents[1] / "viewer/static/shared"  # Its files are served as if they were in `static`.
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


def playground_routes(action_cls: type) -> list[Route]:
    """Make the routes of `/web`, to which `/` redirects. Links are relative, so they work behind a proxy's prefix.

    The REPL has a page of its own. Any other environment's builds its form from the action's schema at `/schema`.
    """
    page = "repl.html" if action_cls is REPLAction else "schema.html"

    async def send_page(_: Request) -> Response:
        return HTMLResponse(_TEMPLATES.get_template(page).render(), headers=_HEADERS)

    return [
        Route("/", RedirectResponse("web")),
        Route("/web", send_page),
        Route("/web/", RedirectResponse("../web"), methods=["GET"]),
        *(_asset_route(path) for path in [*_STATIC.iterdir(), *_SHARED.iterdir()] if path.suffix in _MEDIA_TYPES),
    ]


def _asset_route(path: Path) -> Route:
    async def send_file(_: Request) -> Response:
        return FileResponse(path, headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    return Route(f"/web/{path.name}", send_file)

"""The playground's files, without a browser."""

import re
from pathlib import Path

from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from rlmenv import create_app, create_repl_app, server, viewer
from tests.server.support import Add, Counter, Total


def files_loaded_by(app):
    client = TestClient(Starlette(routes=[Mount("/prefix", app)]))
    page = client.get("/prefix/web/")
    assert page.url.path == "/prefix/web" and page.headers["content-type"] == "text/html; charset=utf-8"
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy

    pending, seen = re.findall(r'(?:src|href)="web/(.*?)"', page.text), set()
    while pending:
        seen.add(name := pending.pop())
        asset = client.get(f"/prefix/web/{name}")
        assert asset.status_code == 200 and asset.headers["x-content-type-options"] == "nosniff"
        pending += set(re.findall(r'from "\./(.*?)"', asset.text)) - seen
    assert client.get("/prefix/web/playground.py").status_code == 404
    return seen


def test_each_page_and_all_that_it_loads_come_from_this_server():
    repl = files_loaded_by(create_repl_app())
    schema = files_loaded_by(create_app(Counter, Add, Total, playground=True))
    assert "repl.js" in repl - schema and "schema.js" in schema - repl
    static = [*Path(server.__file__).parent.glob("static/*"), *Path(viewer.__file__).parent.glob("static/shared/*")]
    assert repl | schema == {path.name for path in static if path.suffix != ".html"}

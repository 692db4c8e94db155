"""The playground's files, without a browser."""

import re
from pathlib import Path

from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from rlmenv import create_repl_app, server


def test_the_page_and_all_that_it_loads_come_from_this_server():
    client = TestClient(Starlette(routes=[Mount("/prefix", create_repl_app())]))
    page = client.get("/prefix/web/")
    assert page.url.path == "/prefix/web" and page.headers["content-type"] == "text/html; charset=utf-8"
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy

    pending, seen = re.findall(r'(?:src|href)="web/(.*?)"', page.text), {"index.html"}
    while pending:
        seen.add(name := pending.pop())
        asset = client.get(f"/prefix/web/{name}")
        assert asset.status_code == 200 and asset.headers["x-content-type-options"] == "nosniff"
        pending += set(re.findall(r'from "\./(.*?)"', asset.text)) - seen
    assert seen == {path.name for path in (Path(server.__file__).parent / "static").iterdir()}
    assert client.get("/prefix/web/playground.py").status_code == 404

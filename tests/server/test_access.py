"""Who gets in. Every request here goes to a loopback server of the test's own; only its headers vary."""

import base64

import pytest
from starlette.testclient import TestClient
from websockets.exceptions import InvalidStatus

from rlmenv import ConfigError, EnvClient, create_app
from tests.server.support import Add, Counter, Total, ask, http, socket_to

TOKEN = "s3cret-token?>"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
    ],
)
def test_host_and_origin(counter_url, headers, status):
    assert http("POST", f"{counter_url}/reset", headers=headers).status_code == status


def test_a_foreign_page_reaches_neither_the_socket_nor_the_agents_tools(repl_url):
    with pytest.raises(InvalidStatus, match="403"):
        socket_to(repl_url, origin="https://page.example")
    assert http("POST", f"{repl_url}/mcp", json={}, headers={"Origin": "https://page.example"}).status_code == 403


def test_the_operator_can_allow_a_name_and_an_origin(serve):
    url = serve(create_app(Counter, Add, Total, allowed_hosts=["Env.example"], allowed_origins=["https://ui.example/"]))
    assert http("POST", f"{url}/reset", headers={"Host": "env.example:80", "Origin": "https://ui.example"}).is_success


def test_a_browser_lets_an_allowed_page_and_no_other_read_replies(serve):
    url = serve(create_app(Counter, Add, Total, token=TOKEN, allowed_origins=["https://UI.example/"]))
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in (("https://ui.example", "https://ui.example"), ("https://page.example", None)):
        for method, headers in (("OPTIONS", preflight), ("POST", {"Authorization": f"Bearer {TOKEN}"})):
            response = http(method, f"{url}/reset", headers={"Origin": origin, **headers})
            assert (response.is_success, response.headers.get("access-control-allow-origin")) == (
                bool(allowed),
                allowed,
            )
    assert http("POST", f"{url}/reset", headers={"Origin": "https://ui.example"}).status_code == 401


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("allowed_origins", origin) for origin in ("*", "", "ui.example", "https://ui.example/app")),
        *(("allowed_hosts", host) for host in ("*.example", "http://env.example")),
    ],
)
def test_an_origin_or_a_host_that_could_never_match_is_refused(option, value):
    with pytest.raises(ConfigError, match=f"Each of {option} must be .*, like"):
        create_app(Counter, Add, Total, **{option: [value]})


def test_a_token_guards_everything_that_runs_code_or_holds_data(serve):
    url = serve(token=TOKEN)
    guarded = ["POST /reset", "POST /step", "GET /state", "POST /sessions", "POST /mcp", "GET /metrics"]
    for route in [*guarded, "GET /repl_env/splits", "POST /web/task"]:
        method, path = route.split()
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
            assert http(method, url + path, headers=headers).status_code == 401, route
    assert all(http("GET", url + path).is_success for path in ("/health", "/web", "/schema"))
    assert http("GET", f"{url}/metrics", headers={"Authorization": f"Bearer {TOKEN}", "Host": "any.example"}).is_success

    with pytest.raises(PermissionError, match="needs its token") as raised:
        EnvClient(url, token="wrong-one").sync().connect()
    assert TOKEN not in str(raised.value) and "wrong-one" not in str(raised.value)
    with EnvClient(url, token=TOKEN).sync() as client:
        assert not client.reset().done


def test_a_browser_shows_the_token_as_a_subprotocol(serve):
    url = serve(create_app(Counter, Add, Total, token=TOKEN))
    shown = "bearer." + base64.urlsafe_b64encode(TOKEN.encode()).decode().rstrip("=")
    with socket_to(url, subprotocols=["rlmenv", shown], origin=url) as socket:
        assert (socket.subprotocol, ask(socket, "step", amount=2)["reward"]) == ("rlmenv", 1.0)
    for wrong in ("bearer.A", "bearer.", shown + "A"):
        with pytest.raises(InvalidStatus, match="401"):
            socket_to(url, subprotocols=["rlmenv", wrong])


@pytest.mark.parametrize(("options", "status"), [({}, 403), ({"no_auth": True}, 200)])
def test_an_app_that_is_bound_to_another_address_needs_a_token_or_the_opt_out(options, status):
    app = create_app(Counter, Add, Total, **options)
    with TestClient(app, base_url="http://192.0.2.1") as in_process:  # It calls the app directly, with no socket.
        assert in_process.post("/reset").status_code == status
        assert in_process.post("http://testserver/reset").status_code == 200


@pytest.mark.parametrize("token", ["", " ", "two words", "é"])
def test_an_unusable_token_is_refused_rather_than_ignored(token):
    with pytest.raises(ConfigError, match="printable ASCII"):
        create_app(Counter, Add, Total, token=token)


@pytest.mark.parametrize(
    "options",
    [{"idle_timeout_s": 0}, {"context_cache_mb": 1.5}, {"max_concurrent_envs": 0}, {"allowed_hosts": "env.example"}],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=f"{next(iter(options))} must be"):
        create_app(Counter, Add, Total, **options)

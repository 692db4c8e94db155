"""A small environment, and ways to talk to a server with no client library in between."""

import json
import threading

import httpx
import psutil
from websockets.sync.client import connect

from rlmenv import Action, Environment, Observation, State


class Add(Action):
    amount: int = 0
    hang: bool = False


class Total(Observation):
    total: int = 0


class Counter(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        super().__init__()
        self.total = 0
        self.threads = {threading.get_ident()}
        self.hanging, self.closed = threading.Event(), threading.Event()

    def reset(self, start=0):
        self.total = start
        return Total(total=start)

    def step(self, action):
        self.threads.add(threading.get_ident())
        if action.hang:
            self.hanging.set()
            self.closed.wait()
        if action.amount < 0:
            raise {-1: KeyError, -2: SystemExit, -3: StopIteration}[action.amount]("negative")
        self.total += action.amount
        return Total(total=self.total, reward=action.amount / 2, done=self.total >= 10, metadata={"seen": True})

    @property
    def state(self):
        return State(step_count=self.total)

    def close(self):
        self.closed.set()


def socket_to(url, path="/ws", **options):
    return connect(url.replace("http", "ws", 1) + path, proxy=None, max_size=None, open_timeout=60, **options)


def say(socket, message):
    socket.send(message if isinstance(message, str | bytes) else json.dumps(message))
    return json.loads(socket.recv(60))


def ask(socket, kind, /, **data):
    return say(socket, {"type": kind, "data": data})["data"]


def http(method, url, **options):
    with httpx.Client(trust_env=False, verify=False, timeout=60) as client:  # Loading certificates is slow.
        return client.request(method, url, **options)


def metric(url, name):
    lines = http("GET", f"{url}/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"rlmenv_{name} "))


def agent_at(url):
    """Opens an MCP session, and gives a function that runs a cell in it."""
    headers = {"Accept": "application/json, text/event-stream"}

    def rpc(method, **params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return http("POST", f"{url}/mcp", json=message, headers=headers)

    hello = rpc("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "t", "version": "1"})
    headers["Mcp-Session-Id"] = hello.headers["mcp-session-id"]
    return lambda code: rpc("tools/call", name="run_python", arguments={"code": code}).text


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

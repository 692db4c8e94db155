"""A real cluster of two nodes, on loopback only."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import threading
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest

from rlmenv import ConfigError, ModelAccessError, read_trace
from rlmenv.eval import evaluate
from rlmenv.eval.ray_connection import loopback_only
from rlmenv.rubrics.loading import load_rubric
from rlmenv.tasks import TaskSpec, load_tasks
from tests.eval.support import SOLUTION, number_of, results_in, write_tasks
from tests.support.command import rlmenv
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import repl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    import ray
    from ray.cluster_utils import Cluster

    with pytest.MonkeyPatch.context() as patch, loopback_only():
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        cluster = Cluster()
        try:
            cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False)
            cluster.add_node(node_ip_address="127.0.0.1")
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def node_id():
    import ray

    return ray.get_runtime_context().get_node_id()


def comparable(folder):
    return [replace(result, duration_s=0.0) for result in results_in(folder)]


def test_results_equal_the_local_ones(cluster, tmp_path):
    def reply(request):
        odd = number_of(request.messages) % 2
        return repl("import random\nFINAL(random.random())") if odd else SOLUTION

    tasks = write_tasks(tmp_path, 6)
    with ModelServer(reply) as server:
        options = {"base_url": server.base_url, "samples": 2, "methods": "plain,repl,depth2", "price": (1, 2)}
        here = evaluate(tasks, "m", out=tmp_path / "here", **options)
        there = evaluate(tasks, "m", out=tmp_path / "there", ray=True, **options)
    assert comparable(tmp_path / "there") == comparable(tmp_path / "here")
    assert (there.episodes, there.by_method["repl"].mean_reward, there.usage) == (36, 0.5, here.usage)
    for result in results_in(tmp_path / "there"):
        assert read_trace(tmp_path / "there" / result.trace).events[-1].final_answer == result.final_answer


def test_the_cluster_listens_on_loopback_only(cluster):
    listening = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            listening |= {end.laddr.ip for end in process.net_connections("tcp") if end.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1"}


def arrive(log):
    with open(log, "a") as file:
        print(node_id(), file=file)
    return "1 2 3"


class NotedText(str):
    """Notes each node on which it is unpickled."""

    def __reduce_ex__(self, protocol):
        return arrive, (self.log,)


@dataclass(frozen=True)
class NotedSource:
    key: str
    folder: Path

    def load(self):
        with open(self.folder / "loads", "a") as file:
            print(self.key, os.getpid(), file=file)
        text = NotedText("1 2 3")
        text.log = str(self.folder / self.key)
        return text


def test_a_context_is_loaded_once_and_sent_once_to_each_node(cluster, tmp_path):
    async def slow_solver(messages):
        await asyncio.sleep(0.05)
        return SOLUTION

    tasks = [TaskSpec(f"t{n}", "Add up.", "6", NotedSource("ab"[n // 12], tmp_path)) for n in range(24)]
    assert evaluate(tasks, slow_solver, ray=True, concurrency=4).mean_reward == 1
    assert sorted((tmp_path / "loads").read_text().splitlines()) == [f"a {os.getpid()}", f"b {os.getpid()}"]
    for key in "ab":
        assert list(Counter((tmp_path / key).read_text().split()).values()) == [1, 1]


REWARD_FILE = """
import functools, threading
from pathlib import Path
import reward_helpers
from rlmenv import LLMJudge, REPLRubric, Rubric, WeightedSum, load_model

SCALE = int(Path(__file__).with_name("scale").read_text())
LOCK = threading.Lock()

@functools.cache
def scaled(points):
    return reward_helpers.half(points) / SCALE

class Points(Rubric):
    def reset(self):
        self.points = None

    def forward(self, action, observation):
        with LOCK:
            return scaled(len(self.task_info.metadata["points"]))

judge = LLMJudge("Grade {{answer}}", load_model("judge", base_url={base_url!r}), cache=True)
rubric = REPLRubric(outcome=WeightedSum([Points(), judge], [0.5, 0.5]))
"""


def test_a_rubric_and_large_metadata_reach_nodes_that_lack_their_files(cluster, tmp_path, monkeypatch):
    (folder := tmp_path / "rewards").mkdir()
    monkeypatch.syspath_prepend(folder)
    (folder / "scale").write_text("50000")
    (folder / "reward_helpers.py").write_text("def half(number): return number / 2")
    tasks = [replace(task, metadata={"points": [1] * 50_000}) for task in load_tasks(write_tasks(tmp_path, 4))]
    with ModelServer(lambda request: "1" if "Grade" in request.messages[-1]["content"] else SOLUTION) as server:
        (folder / "reward.py").write_text(REWARD_FILE.format(base_url=server.base_url))
        rubric = load_rubric(f"{folder}/reward.py:rubric")
        shutil.rmtree(folder)
        summary = evaluate(tasks, "m", base_url=server.base_url, rubric=rubric, ray=True)
    assert (summary.mean_reward, summary.scored, summary.usage.calls) == (0.75, 4, 4)


def test_a_rejected_key_stops_the_cluster_with_one_line(cluster, tmp_path):
    with ModelServer(Response("Incorrect API key", status=401)) as server, pytest.raises(ModelAccessError) as caught:
        evaluate(write_tasks(tmp_path, 50), "m", base_url=server.base_url, ray=True, concurrency=2)
    assert "rejected the key" in str(caught.value) and "\n" not in str(caught.value)
    assert len(server.requests) <= 2


def test_a_node_that_cannot_load_the_model_is_named(cluster, tmp_path):
    class Unloadable:
        def __call__(self, messages):
            return SOLUTION

        def __reduce__(self):
            return __import__, ("only_on_the_driver",)

    with pytest.raises(ConfigError, match=r"127\.0\.0\.1 cannot run episodes .*'only_on_the_driver'"):
        evaluate(write_tasks(tmp_path), Unloadable(), ray=True)


def eval_command(tmp_path, *arguments, **environment):
    """Under the `cluster` fixture, the command inherits the setting that keeps Ray on loopback."""
    with ModelServer(SOLUTION) as server:
        model = ["--model", "m", "--base-url", server.base_url, "--out", tmp_path / "out", "--json"]
        return rlmenv("eval", write_tasks(tmp_path), *model, *arguments, **{"RAY_ADDRESS": ""} | environment)


@pytest.mark.parametrize("given", ["flag", "variable"])
def test_the_command_joins_a_running_cluster_and_leaves_it_running(cluster, tmp_path, given):
    import ray

    jobs = len(ray._private.state.jobs())
    if given == "flag":
        done = eval_command(tmp_path, f"--ray={cluster.address}")
    else:
        done = eval_command(tmp_path, "--ray", RAY_ADDRESS=cluster.address)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["mean_reward"] == 1
    assert len(ray._private.state.jobs()) == jobs + 1 and all(node["Alive"] for node in ray.nodes())


def test_a_missing_token_and_a_dead_address_are_named(cluster, tmp_path):
    done = eval_command(tmp_path, "--ray", cluster.address, HOME=str(tmp_path))
    assert done.returncode == 2 and "ray get-auth-token" in done.stderr
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = eval_command(tmp_path, "--ray", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert done.returncode == 2 and "ConnectionRefusedError" in done.stderr


def test_killing_a_node_loses_and_repeats_nothing(cluster, tmp_path, out):
    killed = threading.Event()

    def kill():
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        killed.set()

    async def reply(request):
        if len(server.requests) == 12:  # By now all four episodes in flight are waiting here, on both nodes.
            threading.Thread(target=kill).start()
        while len(server.requests) > 8 and not killed.is_set():
            await asyncio.sleep(0.05)
        return SOLUTION

    with ModelServer(reply) as server:
        summary = evaluate(write_tasks(tmp_path, 30), "m", base_url=server.base_url, out=out, ray=True, concurrency=4)
    lines = [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
    assert sorted(line["position"] for line in lines) == list(range(30))
    assert (summary.mean_reward, summary.scored, summary.errors) == (1, 30, 0)
    assert summary.failed_attempts >= 1
    assert all((out / line["trace"]).exists() for line in lines)


def test_the_command_starts_a_cluster_of_its_own(tmp_path):
    done = eval_command(tmp_path, "--ray", HOME=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["mean_reward"] == 1

"""`rlms` and DSPy's RLM for `benchmarks.quality`, and the loopback server through which they reach its model.

Both run the model's code with no sandbox. DSPy's default, Pyodide under Deno, would have to be downloaded.
"""

import asyncio
import contextlib
import json
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer

from benchmarks.quality_questions import Question
from rlmenv import LLMClient

Peer = Callable[[str, object, str, int], str]


@contextlib.contextmanager
def _served(model: LLMClient) -> Iterator[str]:
    """Offer `model` as an OpenAI-compatible server, and give its base URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                status, body = 200, _completion(model, request["messages"])
            except Exception as error:
                status, body = 400, {"error": {"message": str(error)}}
            with contextlib.suppress(ConnectionError):  # A peer that is out of time has been ended.
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args: object) -> None:
            pass

    HTTPServer.request_queue_size = 1000
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def _completion(model: LLMClient, messages: list[dict[str, str]]) -> dict[str, object]:
    # `rlms` demands its last answer in the assistant's role, which llama.cpp's server refuses. Here that works.
    reply = asyncio.run(model.chat([*messages[:-1], {**messages[-1], "role": "user"}]))
    message = {"role": "assistant", "content": reply.text}
    choice = {"index": 0, "message": message, "finish_reason": "length" if reply.truncated else "stop"}
    usage = {"prompt_tokens": reply.input_tokens, "completion_tokens": reply.output_tokens}
    usage["total_tokens"] = sum(usage.values())
    return {"id": "0", "object": "chat.completion", "created": 0, "model": "any", "choices": [choice], "usage": usage}


def ask_peer(peer: Peer, model: LLMClient, question: Question, turns: int, seconds: float | None = None) -> str:
    """Ask in a process that ends with the question. A batch that a peer leaves running would spoil the next one."""
    with (
        _served(model) as url,
        tempfile.TemporaryDirectory() as scratch,
        multiprocessing.get_context("spawn").Pool(1, os.chdir, [scratch]) as pool,
    ):
        answer = pool.apply_async(_answer, (peer, url, question.context, question.text, turns))
        return answer.get(seconds)


def _answer(peer: Peer, url: str, context: object, question: str, turns: int) -> str:
    try:
        return peer(url, context, question, turns)
    except Exception as error:  # The SDKs' errors do not survive pickling.
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


def ask_rlms(url: str, context: object, question: str, turns: int) -> str:
    from rlm import RLM

    backend = {"model_name": "any", "base_url": url, "api_key": "none", "max_retries": 0}
    peer = RLM(backend="openai", backend_kwargs=backend, max_iterations=turns, max_depth=2)
    return peer.completion(context, root_prompt=question).response


def ask_dspy(url: str, context: object, question: str, turns: int) -> str:
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "true"  # Or DSPy would fetch a table of models from the internet.
    import dspy
    from dspy.primitives.local_interpreter import LocalInterpreter

    lm = dspy.LM("openai/any", model_type="chat", api_base=url, api_key="none", cache=False, num_retries=0)
    peer = dspy.RLM("context, query -> answer", max_iters=turns, interpreter_factory=LocalInterpreter)
    with dspy.context(lm=lm):
        return str(peer(context=context, query=question).answer)

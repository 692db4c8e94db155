"""These are the executors that `sandbox.py` compares. Each is opened on a context, runs code, and is closed."""

import atexit
import contextlib
import functools
import io


class Ours:
    """`LocalREPLEnv` with confinement and rollback on."""

    def __init__(self, context):
        from rlmenv import LocalREPLEnv

        self.env = LocalREPLEnv(isolation="strict", max_iterations=10**6)
        self.env.reset(context=context)

    def run(self, code):
        return self.env.execute(code).observation.result.stdout

    def close(self):
        self.env.close()


class LocalRepl:
    def __init__(self, context):
        from rlm.environments.local_repl import LocalREPL

        self.repl = LocalREPL(context_payload=context)

    def run(self, code):
        return self.repl.execute_code(code).stdout

    def close(self):
        self.repl.cleanup()


class Kernel(LocalRepl):
    def __init__(self, context):
        from rlm.environments.ipython_repl import IPythonREPL

        self.repl = IPythonREPL(context_payload=context, kernel_mode="subprocess")


class Smolagents:
    def __init__(self, context):
        from smolagents.local_python_executor import LocalPythonExecutor

        self.executor = LocalPythonExecutor([], timeout_seconds=120)
        self.executor.send_tools({})
        self.executor.send_variables({"context": context})

    def run(self, code):
        return self.executor(code).logs

    def close(self):
        pass


class Monty:
    """A session from one pool that stays warm for the whole run."""

    def __init__(self, context):
        self.checkout = self.pool().checkout()
        self.session = self.checkout.__enter__()
        self.inputs = {"context": context}

    @staticmethod
    @functools.cache
    def pool():
        import pydantic_monty

        pool = pydantic_monty.Monty(max_processes=64).__enter__()
        atexit.register(pool.__exit__, None, None, None)
        return pool

    def run(self, code):
        printed, inputs, self.inputs = [], self.inputs, None
        self.session.feed_run(code, inputs=inputs, print_callback=lambda _, text: printed.append(text))
        return "".join(printed)

    def close(self):
        self.checkout.__exit__(None, None, None)


class Plain:
    """`exec` in this process."""

    def __init__(self, context):
        self.namespace = {"context": context}

    def run(self, code):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, self.namespace)
        return printed.getvalue()

    def close(self):
        pass


EXECUTORS = {
    "rlmenv": Ours,
    "kernel": Kernel,
    "LocalREPL": LocalRepl,
    "smolagents": Smolagents,
    "Monty": Monty,
    "CPython": Plain,
}

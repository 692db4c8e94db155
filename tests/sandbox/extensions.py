"""Worker-side plug-ins for the tests."""


class Relay:
    """Gives cells `host(payload)`, and reports what the worker told it."""

    def __init__(self, namespace, call_host, settings):
        if settings == "refuse":
            raise ValueError("bad settings")
        namespace["host"] = call_host
        self._seen = {"settings": settings, "has_context": "context" in namespace}

    def before_cell(self, code, filename, payload):
        self._seen |= {"code": code, "filename": filename, "payload": payload, "printed": 0}

    def on_stdout(self, text):
        self._seen["printed"] += len(text)

    def after_cell(self):
        return self._seen

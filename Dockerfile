# The REPL environment as a server, for any container host. See docs/reference/server.md.
FROM python:3.12-slim

# A Space runs its container as user 1000.
RUN useradd --create-home --uid 1000 rlmenv

COPY pyproject.toml README.md LICENSE /tmp/rlmenv/
COPY src /tmp/rlmenv/src
RUN pip install --no-cache-dir /tmp/rlmenv && rm -rf /tmp/rlmenv

USER rlmenv
WORKDIR /home/rlmenv
EXPOSE 8000

HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]

# The server refuses to start until RLMENV_TOKEN is set, or RLMENV_NO_AUTH=1 opts out.
CMD ["rlmenv", "serve", "--host", "0.0.0.0", "--port", "8000"]

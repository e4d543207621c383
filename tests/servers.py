"""OpenAI-compatible servers on this machine: a scripted one, and transformers' own."""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from helpers import WORKBENCH, wait_for


def completion(content, finish_reason="stop", tokens=3):
    choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"completion_tokens": tokens}}, {}


@contextmanager
def scripted(reply):
    """A server whose `reply` takes a request's last message and its tries, and gives a status, body and headers."""
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, body, headers):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            with suppress(OSError):  # the client may have given up
                self.send_response(status)
                for name, value in (
                    {"Content-Type": "application/json", "Content-Length": len(data)} | headers
                ).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

        def do_GET(self):
            self.send(200, {"data": [{"id": "scripted"}]}, {})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = body["messages"][-1]["content"]
            with lock:
                server.seen.append(body | {"text": text, "key": self.headers["Authorization"], "at": time.monotonic()})
                server.busy += 1
                server.busiest, tries = max(server.busiest, server.busy), sum(r["text"] == text for r in server.seen)
            answer = reply(text, tries)
            with lock:
                server.busy -= 1
            self.send(*answer)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.busy, server.busiest = [], 0, 0
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def transformers_serve(model, log):
    """The address of `transformers serve` with `model`."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    command = [WORKBENCH.with_name("transformers"), "serve", model, *options]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            wait_for(lambda: server.poll() is not None or "Uvicorn running" in log.read_text(), seconds=400)
            assert server.poll() is None, log.read_text()
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()

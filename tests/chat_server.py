"""A mock of an OpenAI-compatible server, on loopback."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-made-up-for-this-test"


def completion(body, **extra):
    message = {"content": body["messages"][-1]["content"].upper(), "reasoning": "hm"}
    return 200, {"choices": [{"message": message, "finish_reason": "stop", "token_ids": [7, 257]}], **extra}


class Server(ThreadingHTTPServer):
    request_queue_size = 128


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        self.server.headers.append(str(self.headers))
        status, reply = self.server.reply(body)
        if isinstance(reply, Iterator):
            self.stream(reply)
        elif status is not None:
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.send_header("Retry-After", "0.001")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def do_GET(self):
        self.send_response(200 if self.server.models else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"data": self.server.models}).encode())

    def stream(self, chunks):
        """Sends an event for each chunk, until the client hangs up."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream; charset=utf-8")
        self.end_headers()
        with suppress(ConnectionError):
            for chunk in chunks:
                self.wfile.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MY_KEY", KEY)
    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.headers, server.reply = [], [], completion
        server.models = []
        server.settings = [
            f"generate.endpoint=http://127.0.0.1:{server.server_port}/v1/",
            "generate.api_key_env=MY_KEY",
        ]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

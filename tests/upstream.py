"""Another server's LLM, on loopback, which sends what a test tells it to."""

import json
import select
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STALL, BREAK = object(), object()


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def usage(prompt, completion, **more):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion, **more}}


def saying(*pieces, finish="stop"):
    return [*(chunk(content=each) for each in pieces), chunk(finish), usage(10, len(pieces) + 1)]


class Upstream(ThreadingHTTPServer):
    """A script is a status with its body, or a list of chunks, raw bytes, `STALL` and `BREAK`."""

    daemon_threads = True

    def __init__(self, names=("big",), engine="vllm", sees=False, usual=lambda body: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.cards = [{"id": name, "owned_by": engine} for name in names]
        self.sees, self.usual = sees, usual
        self.scripts, self.bodies, self.keys = deque(), [], set()
        self.hung_up = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def script_for(self, body):
        self.bodies.append(body)
        if self.scripts:
            return self.scripts.popleft()
        if "image_url" not in json.dumps(body):
            return self.usual(body) or saying("OK.")
        if self.sees == "drops":
            return saying("OK.")
        return [*saying("OK."), usage(99, 2)] if self.sees else (500, {"error": {"message": "No mmproj"}})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.server.keys.add(self.headers["Authorization"])
        self._reply(*(200, {"data": self.server.cards}) if self.path == "/v1/models" else (404, "No page"))

    def do_POST(self):
        self.server.keys.add(self.headers["Authorization"])
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        script = self.server.script_for(body) if self.path.startswith("/v1/") else (404, "No page")
        if isinstance(script, tuple):
            return self._reply(*script)
        self.send_response(200)
        self.end_headers()
        with suppress(OSError):
            for each in script:
                if each is BREAK:
                    return
                if each is STALL:
                    while not select.select([self.connection], [], [], 0.1)[0]:
                        self.wfile.write(b": still here\n\n")
                    return self.server.hung_up.set()
                line = (
                    each
                    if isinstance(each, bytes)
                    else f"data: {json.dumps(each, ensure_ascii=False)}\r\n\r\n".encode()
                )
                self.wfile.write(line)
            return self.wfile.write(b"data: [DONE]\n\n")
        self.server.hung_up.set()

"""An OpenAI-style server on loopback, whose replies a test decides."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", **parts):
    choice = {"index": 0, "message": {"role": "assistant", "content": content} | parts, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"completion_tokens": 3}}


def question_of(request):
    return request["messages"][-1]["content"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        status, body, *more = self.server.reply(request) if self.path == "/v1/chat/completions" else (404, "not here")
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        headers = {"content-type": "application/json", "content-length": len(content), "retry-after-ms": 1}
        for name, value in (headers | dict(*more)).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(reply):
    """`reply` turns a request into a status, a body and any further headers. The server notes what it was sent."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.reply, server.requests, server.headers = reply, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

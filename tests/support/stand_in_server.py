"""An OpenAI-compatible server on loopback, whose replies a test writes."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}, {}


def error(status, message, **fields):
    return status, {"error": {"message": message, **fields}}, {}


def retried_at_once(reply):
    """Return the reply with a header that spares the test the client's backoff."""
    status, body, headers = reply
    return status, body, headers | {"retry-after-ms": 1}


class Server:
    """`reply` gets a request's body. It returns the answer's text, or a status, a body and headers."""

    def __init__(self, reply, models=("big",), port=0):
        self.reply, self.bodies, self.headers = reply, [], []
        self.busy = self.most_busy = 0
        server, lock = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                server.headers.append(str(self.headers))
                self.send(200, {"data": [{"id": name} for name in models]}, {})

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                with lock:
                    server.bodies.append(body)
                    server.headers.append(str(self.headers))
                    server.busy += 1
                    server.most_busy = max(server.most_busy, server.busy)
                reply = server.reply(body)
                with lock:
                    server.busy -= 1
                self.send(*completion(reply) if isinstance(reply, str) else reply)

            def send(self, status, body, headers):
                content = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                for name, value in {
                    "Content-Type": "application/json",
                    "Content-Length": len(content),
                    **headers,
                }.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

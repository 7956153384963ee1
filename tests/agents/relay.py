"""Passes a client's requests to the server and the replies back, unchanged, and keeps both."""

import contextlib
import http.client
import http.server
import json
import re
import threading
from dataclasses import dataclass

# The server's usual port, which is free in the tests' own network.
PORT = 8080
URL = f"http://127.0.0.1:{PORT}"
_HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding"}


@dataclass(repr=False)
class Exchange:
    path: str
    request: dict
    status: int
    reply: bytes = b""

    def count(self, *names):
        """The sum of these fields of the usage. In a stream, the last value holds."""
        return sum(int([0, *re.findall(rf'"{name}":(\d+)'.encode(), self.reply)][-1]) for name in names)

    @property
    def prompt_tokens(self):
        return self.count("prompt_tokens", "input_tokens", "cache_read_input_tokens")

    @property
    def cached_tokens(self):
        return self.count("cached_tokens", "cache_read_input_tokens")

    def __repr__(self):
        outcome = f"{self.cached_tokens} of {self.prompt_tokens} tokens cached" if self.status == 200 else self.reply
        return f"{self.path}: {self.status}, {outcome}"


def save(exchanges, path):
    path.write_text(json.dumps([vars(it) | {"reply": it.reply.decode(errors="replace")} for it in exchanges], indent=1))


class _Handler(http.server.BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        with contextlib.closing(upstream), contextlib.suppress(ConnectionError):
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            exchange = Exchange(self.path, json.loads(body or "{}"), reply.status)
            if self.command == "POST":
                self.server.exchanges.append(exchange)
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() not in _HOP_BY_HOP:
                    self.send_header(name, value)
            self.end_headers()
            while data := reply.read1():
                exchange.reply += data
                self.wfile.write(data)

    do_GET = do_HEAD = do_POST = relay


@contextlib.contextmanager
def relay(port):
    """Stands at `URL` for the server on `port`, and gives the list that the POST requests are added to."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", PORT), _Handler) as server:
        server.upstream, server.exchanges = port, []
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.exchanges
        finally:
            server.shutdown()

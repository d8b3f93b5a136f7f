"""An HTTPS server and a proxy on the loopback address, with a certificate authority of their own."""

import functools
import http.server
import select
import socket
import ssl
import threading
from contextlib import contextmanager

HOST = "127.0.0.1"


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Site(Quiet):
    """Serves a folder, or answers as `server.misbehave(handler)` does."""

    def do_GET(self):
        self.server.asked.append(self.path)
        (self.server.misbehave or Quiet.do_GET)(self)


class Proxy(Quiet):
    def do_CONNECT(self):
        self.server.asked.append(self.path)
        with socket.create_connection((HOST, int(self.path.rpartition(":")[2]))) as upstream:
            self.send_response(200)
            self.end_headers()
            other = {upstream: self.connection, self.connection: upstream}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)


@contextmanager
def serving(handler, folder, authority=None):
    """The server, with its `url` and the paths that it was `asked` for. With an authority it speaks HTTPS."""
    with http.server.ThreadingHTTPServer((HOST, 0), functools.partial(handler, directory=folder)) as server:
        if authority:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert(HOST).configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if authority else 'http'}://{HOST}:{server.server_port}"
        server.folder, server.asked, server.misbehave, server.closing = folder, [], None, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()

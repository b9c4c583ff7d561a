"""An HTTP server on loopback that serves files, and misbehaves in the ways that real ones do."""

import contextlib
import functools
import gzip
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class FileServer(ThreadingHTTPServer):
    """Serves `files[name]` at `/HOW/name`, where HOW names a method of `Handler`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.release = {}, None, threading.Event()
        # A proxy in the environment must not get these requests.
        os.environ["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def url(self, path, user=""):
        return f"http://{user}127.0.0.1:{self.server_port}/{path}"

    def handle_error(self, request, address):
        """Clients hang up on purpose."""


@contextlib.contextmanager
def serving():
    """A server of its own, which keeps a list of its requests."""
    with FileServer() as server:
        server.requests = []
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()


@functools.cache
def shared():
    return FileServer()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        _, how, name = urlsplit(self.path).path.split("/", 2)
        if self.server.requests is not None and self.command == "GET":
            self.server.requests.append((self.path, self.headers, self.client_address))
        getattr(self, f"serve_{how}")(name)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        if "Transfer_Encoding" not in headers:
            self.send_header("Content-Length", len(body) if length is None else length)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def serve_files(self, name):
        body = self.server.files.get(name)
        if not name:
            links = "".join(f'<a href="{each}">{each}</a>' for each in self.server.files)
            self.reply(200, links.encode(), Content_Type="text/html")
        elif body is None:
            self.reply(404)
        elif wanted := self.headers.get("Range"):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            self.reply(206, body[first : last + 1])
        elif "gzip" in self.headers.get("Accept-Encoding", "") and name.endswith(".html"):
            self.reply(200, gzip.compress(body), Content_Encoding="gzip")
        else:
            self.reply(200, body, Set_Cookie="visited=yes")

    def serve_echo(self, name):
        self.reply(200, name.encode())

    def serve_attachment(self, name):
        self.reply(200, name.encode(), Content_Disposition=f'attachment; filename="{name}"')

    def serve_scripted(self, name):
        """`files[name]` is a list of functions, one for each request. The last one stays."""
        script = self.server.files[name]
        (script.pop(0) if len(script) > 1 else script[0])(self)

    def serve_status(self, name):
        self.reply(int(name), b"an error page")

    def serve_redirect(self, name):
        self.reply(302, Location=f"/{name}?signature=secret")

    def serve_loop(self, name):
        self.reply(302, Location=self.path)

    def serve_cut(self, name):
        body = self.server.files[name]
        self.reply(200, body[: len(body) // 2], length=len(body))
        self.close_connection = True

    def serve_cut_chunks(self, name):
        self.reply(200, b"5\r\nhalf\n\r\n", Transfer_Encoding="chunked")
        self.close_connection = True

    def serve_hang_up(self, name):
        self.close_connection = True

    def serve_silent(self, name):
        self.server.release.wait()

    def serve_stall(self, name):
        """Half of the file, and the rest once `release` is set."""
        body = self.server.files[name]
        self.reply(200, body[: len(body) // 2], length=len(body))
        self.server.release.wait()
        self.wfile.write(body[len(body) // 2 :])

"""A proxy on loopback in front of an S3 server. It counts requests, and delays or spoils them."""

import http.client
import re
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@dataclass
class Answer:
    status: int
    headers: list[tuple[str, str]]
    body: bytes


def error(status: int, code: str, message: str = "by the proxy") -> Answer:
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Answer(status, [], b'<?xml version="1.0" encoding="UTF-8"?>\n' + body.encode())


def _send(
    connection: http.client.HTTPConnection,
    method: str,
    path: str,
    body: bytes,
    headers: dict[str, str],
) -> Answer:
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    return Answer(response.status, response.getheaders(), response.read())


class Exchange(BaseHTTPRequestHandler):
    """One request. A rule ends it with `reply` or `reset`, or else it is passed on."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Proxy"

    def setup(self) -> None:
        super().setup()
        self._upstream = http.client.HTTPConnection(self.server.upstream)

    def handle(self) -> None:
        try:
            with suppress(ConnectionError):
                super().handle()
        finally:
            self._upstream.close()

    def serve(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(size)
        if len(self.body) < size:
            return self.reset()
        url = urlsplit(self.path)
        self.key = unquote(url.path)
        self.operation = self._name(set(parse_qs(url.query, keep_blank_values=True)))
        self._ended = False
        self.server.seen.append(self.operation)
        time.sleep(self.server.delay)
        self.server.rule(self)
        return None if self._ended else self.reply(self.forward())

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = serve

    def _name(self, query: set[str]) -> str:
        if "uploadId" in query:
            return {"PUT": "part", "POST": "complete", "DELETE": "abort"}.get(self.command, "parts")
        if "uploads" in query:
            return "begin" if self.command == "POST" else "uploads"
        return "list" if "list-type" in query else self.command.lower()

    def forward(self) -> Answer:
        return _send(self._upstream, self.command, self.path, self.body, self._passed_headers())

    def for_later(self) -> Callable[[], Answer]:
        """Gives a function that sends the request as it is now."""
        parts = self.command, self.path, self.body, self._passed_headers()

        def send() -> Answer:
            with closing(http.client.HTTPConnection(self.server.upstream)) as connection:
                return _send(connection, *parts)

        return send

    def _passed_headers(self) -> dict[str, str]:
        return {name: value for name, value in self.headers.items() if name != "Expect"}

    def reply(self, answer: Answer, *, only: int | None = None) -> None:
        """With `only`, the connection is closed after so many bytes of the body."""
        self._ended = True
        self.send_response_only(answer.status)
        framing = () if self.command == "HEAD" else ("content-length", "transfer-encoding")
        for name, value in answer.headers:
            if name.lower() not in framing:
                self.send_header(name, value)
        if framing:
            self.send_header("Content-Length", str(len(answer.body)))
        self.end_headers()
        self.wfile.write(answer.body[:only])
        self.close_connection |= only is not None

    def reset(self) -> None:
        self._ended = self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.shutdown(socket.SHUT_RDWR)

    def stall(self) -> None:
        """Says nothing until the client gives up."""
        self.connection.recv(1)
        self._ended = self.close_connection = True

    def log_message(self, format: str, *args: object) -> None:
        pass


class Proxy(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, endpoint: str) -> None:
        super().__init__(("127.0.0.1", 0), Exchange)
        self.upstream = urlsplit(endpoint).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.delay = 0.0
        self.rule: Callable[[Exchange], object] = lambda exchange: None
        # The name of each request's operation, such as "get" or "part", in order of arrival.
        self.seen: list[str] = []


# Rules for what other services do, and MinIO does not.


class BegunLastWins:
    """Amazon acknowledges an upload, but keeps the object of one that began after it."""

    def __init__(self) -> None:
        self._begun: list[str] = []
        self._current: dict[str, int] = {}

    def __call__(self, exchange: Exchange) -> None:
        if exchange.operation == "begin":
            answer = exchange.forward()
            self._begun += re.findall("<UploadId>(.*)</UploadId>", answer.body.decode())
            exchange.reply(answer)
        elif exchange.operation == "complete":
            age = self._begun.index(parse_qs(urlsplit(exchange.path).query)["uploadId"][0])
            if age < self._current.get(exchange.key, 0):
                exchange.reply(Answer(200, [], b"<CompleteMultipartUploadResult/>"))
            else:
                self._current[exchange.key] = age


def lacks_checksum(exchange: Exchange) -> bool:
    names = [name.lower() for name in exchange.headers]
    excuses = ("content-md5", "x-amz-checksum-", "x-amz-copy-source")
    return exchange.command == "PUT" and not any(name.startswith(excuses) for name in names)


def object_lock(exchange: Exchange) -> None:
    """Amazon wants a checksum on each upload to a bucket that has a default retention."""
    if lacks_checksum(exchange):
        words = "Content-MD5 OR x-amz-checksum- HTTP header is required with Object Lock parameters"
        exchange.reply(error(400, "InvalidRequest", words))


def r2(exchange: Exchange) -> None:
    """Acts as Cloudflare R2, which copies a part but refuses any condition on the copy."""
    if any(name.lower().startswith("x-amz-copy-source-if-") for name in exchange.headers):
        exchange.reply(error(501, "NotImplemented"))


def google(exchange: Exchange) -> None:
    """Google Cloud Storage copies no parts."""
    if exchange.operation == "part" and "x-amz-copy-source" in exchange.headers:
        exchange.reply(error(400, "InvalidArgument"))


@contextmanager
def proxying(endpoint: str) -> Iterator[Proxy]:
    with Proxy(endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()

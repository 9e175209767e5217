"""Serve a running vscsid's counters and latency histograms to Prometheus, at /metrics."""

import argparse
import gzip
import http.server
import socket
import socketserver
import sys
from typing import Any

from .client import Client
from .exposition import CONTENT_TYPE
from .metrics import Scraper
from .snapshot import add_connection_options
from .version import add_version_option

DEFAULT_PORT = 9747
DEFAULT_DETAIL_LIMIT = 1000
SILENT_CLIENT_S = 30


class Handler(http.server.BaseHTTPRequestHandler):
    timeout = SILENT_CLIENT_S
    server: "Server"

    def do_GET(self) -> None:
        body = self.server.scraper.scrape().encode()
        self.send_response(200)
        self.send_header("Content-Type", CONTENT_TYPE)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, port: int, scraper: Scraper) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.scraper = scraper
        super().__init__((address, port), Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a scraper may hang up when it likes
            super().handle_error(request, client_address)


def serve(options: argparse.Namespace, program: str) -> None:
    def say(text: str) -> None:
        print(f"{program}: {text}", file=sys.stderr, flush=True)

    scraper = Scraper(Client(options.socket, options.timeout), options.detail_limit, say)
    with Server(options.address, options.port, scraper) as server:
        host = f"[{options.address}]" if ":" in options.address else options.address
        say(f"serving http://{host}:{server.server_address[1]}/metrics")
        server.serve_forever()


def port(text: str) -> int:
    if not 0 <= int(text) <= 65535:
        raise ValueError(text)
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_connection_options(parser)
    add = parser.add_argument
    add("--address", default="127.0.0.1", help="where to listen; it has no login (127.0.0.1)")
    add("--port", type=port, default=DEFAULT_PORT, help=f"0 for any free one ({DEFAULT_PORT})")
    add(
        "--detail-limit",
        type=int,
        default=DEFAULT_DETAIL_LIMIT,
        metavar="DISKS",
        help="with more disks, leave out their latency buckets and unused counters (%(default)s)",
    )
    add_version_option(parser, "vscsi-exporter")
    options = parser.parse_args()
    if not options.address:
        parser.error("--address is empty; 0.0.0.0 means every interface")
    try:
        serve(options, parser.prog)
    except OSError as error:
        sys.exit(
            f"{parser.prog}: Cannot listen on {options.address}, port {options.port}: "
            f"{error.strerror}. Choose another --address or --port."
        )
    except KeyboardInterrupt:
        return 130
    return 0

"""Serve a running vscsid's counters and latency histograms to Prometheus, at /metrics."""

import argparse
import socket
import socketserver
import sys
from typing import Any

from .client import Client
from .snapshot import add_connection_options

DEFAULT_PORT = 9747
SILENT_CLIENT_S = 30


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, port: int, handler: Any) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, port), handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a scraper may hang up when it likes
            super().handle_error(request, client_address)


def serve(options: argparse.Namespace, program: str) -> None:
    # Only now, so that --help works without the library.
    from prometheus_client import CollectorRegistry, MetricsHandler

    from .metrics import DaemonCollector

    def say(text: str) -> None:
        print(f"{program}: {text}", file=sys.stderr, flush=True)

    registry = CollectorRegistry()
    registry.register(DaemonCollector(Client(options.socket, options.timeout), say))
    handler: Any = MetricsHandler.factory(registry)
    handler.timeout = SILENT_CLIENT_S
    with Server(options.address, options.port, handler) as server:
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
    options = parser.parse_args()
    if not options.address:
        parser.error("--address is empty; 0.0.0.0 means every interface")
    try:
        serve(options, parser.prog)
    except ModuleNotFoundError as error:
        sys.exit(f"{parser.prog}: {error}. Install the package python3-prometheus-client.")
    except OSError as error:
        sys.exit(
            f"{parser.prog}: Cannot listen on {options.address}, port {options.port}: "
            f"{error.strerror}. Choose another --address or --port."
        )
    except KeyboardInterrupt:
        return 130
    return 0

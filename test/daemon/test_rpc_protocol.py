"""JSON-RPC on the wire: framing, batches, bad input and bad clients."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.daemon import Daemon

PING = {"jsonrpc": "2.0", "id": 1, "method": "framework_wait_init"}
PONG = {"jsonrpc": "2.0", "id": 1, "result": True}


@pytest.fixture(scope="module")
def daemon():
    """One for all, as nothing here may harm it."""
    with Daemon() as shared:
        yield shared


def encode(message):
    return json.dumps(message, ensure_ascii=False).encode()


def test_requests_follow_each_other_with_or_without_space(daemon):
    with daemon.connect() as client:
        client.send(encode(PING) + encode(PING | {"id": "two"}) + b"\r\n " + encode(PING))
        assert [client.receive()["id"] for _ in range(3)] == [1, "two", 1]


def test_a_request_may_arrive_a_byte_at_a_time(daemon):
    with daemon.connect() as client:
        for byte in encode(PING | {"id": 'é€𝄞"}'}):
            client.send(bytes([byte]))
            daemon.rpc("framework_wait_init")  # lets the daemon read it
        assert client.receive() == PONG | {"id": 'é€𝄞"}'}


def test_a_client_that_has_finished_sending_gets_its_reply(daemon):
    with daemon.connect() as client:
        client.send(PING)
        client.socket.shutdown(socket.SHUT_WR)
        assert client.receive() == PONG


def test_notifications_run_and_get_no_reply(daemon):
    with daemon.connect() as client:
        client.send({"jsonrpc": "2.0", "method": "log_set_flag", "params": {"flag": "nvme"}})
        client.send([{"jsonrpc": "2.0", "method": "nonesuch"}])
        assert client.call("log_get_flags")["nvme"] is True
        client.send(PING | {"id": None})
        assert client.receive() == PONG | {"id": None}


def test_a_batch_answers_each_request_in_order(daemon):
    with daemon.connect() as client:
        notification = {"jsonrpc": "2.0", "method": "framework_wait_init"}
        client.send([notification, PING, 7, PING | {"id": 2, "method": "nonesuch"}, notification])
        first, second, third = client.receive()
    assert first == PONG
    assert (second["id"], second["error"]["code"]) == (None, -32600)
    assert (third["id"], third["error"]["code"]) == (2, -32601)


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ([], -32600),
        ({}, -32600),
        ("text", -32600),
        (PING | {"jsonrpc": "1.0"}, -32600),
        (PING | {"method": 7}, -32600),
        (PING | {"method": "framework_wait_init\0"}, -32600),
        (PING | {"id": {}}, -32600),
        (PING | {"method": "€" * 999}, -32601),
        (PING | {"method": "x" + "€" * 999}, -32601),
        (PING | {"params": [1]}, -32602),
        (PING | {"params": "text"}, -32602),
    ],
)
def test_a_bad_request_is_refused_and_the_next_is_served(daemon, message, code):
    with daemon.connect() as client:
        client.send(message)
        assert client.receive()["error"]["code"] == code
        assert client.call("framework_wait_init")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"GET / HTTP/1.1\r\n", "not valid JSON"),
        (b'{"id": 1,}', "not valid JSON"),
        (b'{"method": "\xff"}', "utf-8"),
        (b"\0", "not valid JSON"),
        (b"[" * 100_000, "too deep"),
        (b'{"method": "' + b"x" * (17 << 20), "too large"),
        (b"[" + b"{}," * (1 << 20), "too large"),
    ],
    ids=["http", "comma", "encoding", "nul", "deep", "long", "many"],
)
def test_bad_input_ends_its_own_connection(daemon, text, words):
    with daemon.connect() as client:
        with contextlib.suppress(ConnectionError):
            client.send(text)
        assert words in client.receive()["error"]["message"]
        with pytest.raises(ConnectionError):
            client.receive()
    # Its share of the memory is free again.
    assert daemon.rpc("framework_load_config", text='{"subsystems": []}' + " " * (1 << 20)) == []


def test_stuck_clients_block_no_other(daemon):
    with contextlib.ExitStack() as stack:
        for _ in range(130):
            stack.enter_context(daemon.connect())
        half, deaf = stack.enter_context(daemon.connect()), stack.enter_context(daemon.connect())
        half.send(b'{"jsonrpc": "2.0", "meth')
        deaf.send(encode(PING | {"method": "rpc_get_methods"}) * 1000)
        assert daemon.rpc("framework_wait_init")
        assert "Only part of the request" in half.receive()["error"]["message"]


@pytest.mark.threads
def test_a_call_that_waits_blocks_no_other(daemon):
    with daemon.connect() as waiting:
        params = {"name": "late", "timeout": 100_000}
        waiting.send(PING | {"method": "bdev_get_bdevs", "params": params})
        daemon.malloc("late")
        assert waiting.receive()["result"][0]["name"] == "late"


@pytest.mark.threads
def test_many_clients_at_once(start_daemon):
    daemon = start_daemon("--keep-config", "kept.json")

    def work(number):
        name = daemon.malloc(f"M{number}", 1)
        parts = daemon.rpc("bdev_split_create", base_bdev=name, split_count=2)
        daemon.rpc("bdev_set_qos_limit", name=parts[0], group="all", rw_ios_per_sec=1000)
        daemon.controller(f"vm{number}", *parts)
        assert parts[1] in daemon.bdevs()
        if number % 2:
            daemon.rpc("bdev_malloc_delete", name=name)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))
    before = daemon.bdevs()
    daemon.restart(kill=True)
    assert len(before) == 8 * 3
    assert daemon.bdevs().keys() == before.keys()

"""The timeouts of a server that runs in a thread of this process, on loopback."""

import socket
import threading
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest
import tritonclient.http as triton

import autoparallel as ap
from autoparallel.serving.app import Limits, build_application
from autoparallel.serving.connections import HttpServer, Timeouts
from autoparallel.serving.server import open_listener
from tests.support.graphs import parse_test_model
from tests.support.sessions import suspend_workers, wait_until

MODEL = parse_test_model("(int64[1] size) => (float[N] zeros) { zeros = ConstantOfShape(size) }")
HEADERS = b"POST /v2/models/m/infer HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    ap.partition(MODEL, "1").save(output_directory := tmp_path_factory.mktemp("served"))
    with ap.Session(output_directory) as session:
        yield session


@contextmanager
def start_server(session, timeouts):
    server = HttpServer(build_application({"m": session}, Limits(10**6, 2, timeouts=timeouts)), timeouts, 2)
    with open_listener("127.0.0.1", 0) as listener:
        server.address = listener.getsockname()
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        yield server
        server.should_exit = True
        thread.join(60)


@pytest.fixture(scope="module")
def server(session):
    with start_server(session, Timeouts(0.5, 0.5, 0.5)) as server:
        yield server


def encode_request(size):
    inputs = [triton.InferInput("size", [1], "INT64").set_data_from_numpy(np.int64([size]), False)]
    body, _ = triton.InferenceServerClient.generate_request_body(inputs)
    return HEADERS % len(body) + body


def read_until_closed(client):
    received = bytearray()
    with suppress(ConnectionError):
        while chunk := client.recv(1 << 20):
            received += chunk
    return received


@pytest.mark.parametrize(
    ("sent", "expected_status"),
    [(b"", b""), (b"POST /v2 HTTP/1.1\r\nHo", b""), (HEADERS % 9 + b"{", b"408"), (encode_request(1) + b"GET", b"200")],
)
def test_stalled_request_is_disconnected(server, sent, expected_status):
    with socket.create_connection(server.address, 30) as client:
        client.sendall(sent)
        assert read_until_closed(client)[9:12] == expected_status


@pytest.mark.parametrize("prefix", [b"GET /", HEADERS % 10**7], ids=["headers", "body of a refused request"])
def test_trickled_bytes_do_not_extend_the_timeout(server, prefix):
    with socket.create_connection(server.address, 30) as client, pytest.raises(ConnectionError):
        client.sendall(prefix)
        for _ in range(600):
            client.sendall(b"a")
            threading.Event().wait(0.05)


def test_client_that_never_reads_is_disconnected(server):
    with socket.create_connection(server.address, 30) as client:
        client.sendall(encode_request(2**23))
        client.recv(1, socket.MSG_PEEK)
        wait_until(lambda: not server.server_state.connections)
        assert len(read_until_closed(client)) < 4 * 2**23


def test_running_request_is_not_timed_out(server, session):
    with socket.create_connection(server.address, 30) as client:
        with suspend_workers(session, 0):
            client.sendall(encode_request(1))
            wait_until(lambda: session.executor.pending_count)
            with socket.create_connection(server.address, 30) as idle_client:
                read_until_closed(idle_client)
        assert client.recv(12) == b"HTTP/1.1 200"


def test_number_of_unread_responses_is_bounded(session):
    with start_server(session, Timeouts(0.5, 600, 600)) as server, ExitStack() as stack:
        for _ in range(4):
            client = stack.enter_context(socket.create_connection(server.address, 30))
            client.sendall(encode_request(2**22))
            assert client.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: len(server.server_state.connections) == 2)

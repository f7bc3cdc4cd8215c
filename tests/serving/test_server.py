"""Runs `autoparallel serve` as a subprocess, on a free port of the loopback interface."""

import gzip
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.http as triton
from click.testing import CliRunner
from tritonclient.utils import InferenceServerException

import autoparallel as ap
from autoparallel.cli import command
from tests.support.graphs import assert_same, run_reference_model
from tests.support.launching import find_workers, wait_for_exit
from tests.support.sessions import LOOKUP_MODEL, make_lookup_feeds, wait_until

BEARER = {"Authorization": "Bearer secret"}
INFER = "/v2/models/m/infer"


class Server:
    def __init__(self, process):
        self.process, self.address = process, process.stdout.readline().strip().rpartition("//")[2]

    @property
    def ranks(self):
        return find_workers(self.process.children(recursive=True))

    def send_request(self, path, body=None, headers=BEARER):
        with closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get_metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (.*)", self.send_request("/metrics")[1], re.M)[1])

    @contextmanager
    def suspend_ranks(self):
        ranks = self.ranks.values()
        for rank in ranks:
            rank.suspend()
        try:
            yield
        finally:
            for rank in ranks:
                rank.resume()


def encode_request(index):
    seen = {"name": "seen", "shape": [1, 1], "datatype": "FP32", "data": [[0]]}
    return json.dumps({"inputs": [{"name": "i", "shape": [1], "datatype": "INT64", "data": [index]}, seen]})


def assert_lookup_response(response, index):
    assert response[0] == 200, response
    assert_same(
        np.float32([json.loads(response[1])["outputs"][0]["data"]]),
        run_reference_model(LOOKUP_MODEL, make_lookup_feeds(index))["o"],
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    ap.partition(LOOKUP_MODEL, "dp=2").save(output_directory := tmp_path_factory.mktemp("served"))
    return output_directory


@contextmanager
def start_server(directory, prefix=()):
    arguments = [
        "serve",
        directory,
        "--name",
        "m",
        "--port",
        "0",
        "--max-body",
        "4KiB",
        "--max-queue",
        "3",
        "--max-batch",
        "4",
    ]
    environment = os.environ | {"AUTOPARALLEL_TOKEN": "secret"}
    program = Path(sys.executable).with_name("autoparallel")
    with psutil.Popen([*prefix, program, *arguments], env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            if process.poll() is None:
                process.kill()


@pytest.fixture(scope="module")
def server(directory):
    with start_server(directory) as server:
        yield server


def test_triton_client_gets_health_metadata_and_results(server):
    feeds = make_lookup_feeds(1, 2, 3)
    with triton.InferenceServerClient(server.address) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("m", headers=BEARER)
        assert not client.is_model_ready("other", headers=BEARER)
        assert client.get_server_metadata(BEARER)["extensions"][0] == "binary_tensor_data"
        assert client.get_model_metadata("m", "1", BEARER)["inputs"][0] == {
            "name": "i",
            "datatype": "INT64",
            "shape": [-1],
        }
        for is_binary, compression in ((True, None), (False, "gzip"), (True, "deflate")):
            inputs = [
                triton.InferInput(name, feeds[name].shape, datatype).set_data_from_numpy(feeds[name], is_binary)
                for name, datatype in (("i", "INT64"), ("seen", "FP32"))
            ]
            result = client.infer("m", inputs, headers=dict(BEARER), request_compression_algorithm=compression)
            for name, expected in run_reference_model(LOOKUP_MODEL, feeds).items():
                assert_same(result.as_numpy(name), expected)
        with pytest.raises(InferenceServerException, match=r"\[400\] No value is given for 'seen'"):
            client.infer("m", inputs[:1], headers=dict(BEARER))
    assert server.get_metric('autoparallel_requests_total{model="m",status="200"}') >= 3


def test_triton_client_gets_the_config_and_the_repository(server):
    with triton.InferenceServerClient(server.address) as client:
        config = client.get_model_config("m", "1", dict(BEARER))
        tensors = [
            (tensor["name"], tensor["data_type"], tensor["dims"]) for tensor in config["input"] + config["output"]
        ]
        assert tensors[0] == ("i", "TYPE_INT64", [-1]) and tensors[2] == ("o", "TYPE_FP32", [-1, 64])
        assert client.get_model_repository_index(dict(BEARER)) == [{"name": "m", "version": "1", "state": "READY"}]
        client.load_model("m", dict(BEARER))
        with pytest.raises(InferenceServerException, match=r"\[400\].*parameters config"):
            client.load_model("m", dict(BEARER), config="{}")
        with pytest.raises(InferenceServerException, match=r"\[400\].*cannot be unloaded"):
            client.unload_model("m", dict(BEARER))
        with pytest.raises(InferenceServerException, match=r"\[404\]"):
            client.load_model("other", dict(BEARER))


def test_stalled_connections_exhaust_neither_descriptors_nor_the_queue(directory, capfd):
    headers = f"POST {INFER} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\nContent-Length: 9\r\n\r\n".encode()
    with start_server(directory, ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh"]) as server, ExitStack() as stack:
        for index in range(180):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", int(server.address.split(":")[1]))))
            client.sendall([b"", headers[:20], headers + b"{"][index % 3])
        server.ranks[0].kill()  # a restart needs descriptors too
        assert_lookup_response(server.send_request(INFER, encode_request(1)), 1)
    assert "Too many open files" not in capfd.readouterr().err


def test_request_of_a_disconnected_client_is_aborted_and_the_others_complete(directory):
    with start_server(directory) as server, ThreadPoolExecutor() as pool:
        for rank in server.ranks.values():
            rank.suspend()  # so no step ends until the ranks are replaced
        with closing(http.client.HTTPConnection(server.address)) as client:
            client.request("POST", INFER, encode_request(5), BEARER)
            wait_until(lambda: server.get_metric("autoparallel_unanswered_requests") == 1)
            client.send(b"GET")  # the start of a pipelined request must not hide the disconnection
            futures = [pool.submit(server.send_request, INFER, encode_request(index)) for index in range(2)]
            wait_until(lambda: server.get_metric("autoparallel_unanswered_requests") == 3)
        for index, future in enumerate(futures):
            assert_lookup_response(future.result(), index)
        assert server.get_metric("autoparallel_restarts") == 1


def test_server_listens_only_on_loopback(server):
    listening = [
        connection.laddr.ip for connection in server.process.net_connections("inet") if connection.status == "LISTEN"
    ]
    assert listening == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        (INFER, encode_request(1), {}, 401),
        (INFER, encode_request(1), {"Authorization": "Bearer s\xe9cret"}, 401),
        ("/metrics", None, {}, 401),
        ("/v2/models/other/infer", encode_request(1), BEARER, 404),
        (INFER, None, BEARER, 405),
        (INFER, "{", BEARER, 400),
        (INFER, encode_request(1).replace('"i"', '"\\ud800"'), BEARER, 400),
        (INFER, encode_request(1).replace("INT64", "INT32"), BEARER, 400),
        (INFER, "", BEARER | {"Content-Length": "5000000000"}, 413),
        (INFER, [b" " * 3000] * 2, BEARER, 413),
        (INFER, gzip.compress(b" " * 10**6, mtime=0), BEARER | {"Content-Encoding": "gzip"}, 413),
        (INFER, gzip.compress(encode_request(1).encode(), mtime=0)[:-4], BEARER | {"Content-Encoding": "gzip"}, 400),
        (INFER, encode_request(99), BEARER, 400),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_invalid_request_gets_its_status_and_the_next_succeeds(server, path, body, headers, status):
    response = server.send_request(path, body, headers)
    assert response[0] == status and json.loads(response[1])["error"]
    assert_lookup_response(server.send_request(INFER, encode_request(2)), 2)


def test_full_queue_rejects_requests_until_a_client_disconnects(server):
    with ThreadPoolExecutor() as pool, server.suspend_ranks():
        futures = [pool.submit(server.send_request, INFER, encode_request(index)) for index in range(2)]
        with closing(http.client.HTTPConnection(server.address)) as client:
            client.request("POST", INFER, encode_request(5), BEARER)
            wait_until(lambda: server.get_metric("autoparallel_unanswered_requests") == 3)
            assert server.send_request(INFER, encode_request(3))[0] == 503
        wait_until(lambda: server.get_metric("autoparallel_unanswered_requests") == 2)
    for index, response in enumerate(futures):
        assert_lookup_response(response.result(), index)


def test_server_restarts_killed_ranks(server):
    server.ranks[0].kill()
    assert_lookup_response(server.send_request(INFER, encode_request(4)), 4)
    server.ranks[1].kill()
    wait_until(
        lambda: server.send_request("/v2/health/ready")[0] == 200 and server.get_metric("autoparallel_restarts") == 2
    )
    assert_lookup_response(server.send_request(INFER, encode_request(5)), 5)


def test_sigterm_completes_pending_requests(directory):
    with start_server(directory) as server, ThreadPoolExecutor() as pool:
        ranks = server.ranks.values()
        with server.suspend_ranks():
            futures = [pool.submit(server.send_request, INFER, encode_request(index)) for index in range(3)]
            wait_until(lambda: server.get_metric("autoparallel_unanswered_requests") == 3)
            server.process.send_signal(signal.SIGTERM)
            wait_until(
                lambda: all(connection.status != "LISTEN" for connection in server.process.net_connections("inet"))
            )
        for index, response in enumerate(futures):
            assert_lookup_response(response.result(), index)
        assert server.process.wait(60) == 0 and not wait_for_exit(ranks)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--token", " "], "not empty"), (["--name", "a/b"], "part of a URL"), (["--max-body", "much"], "--max-body")],
)
def test_invalid_option_is_rejected(directory, arguments, message):
    result = CliRunner().invoke(command, ["serve", str(directory), "--port", "0", *arguments])
    assert result.exit_code == 2 and message in result.output


def test_port_in_use_is_reported(directory, server):
    result = CliRunner().invoke(command, ["serve", str(directory), "--port", server.address.rpartition(":")[2]])
    assert result.exit_code == 2 and f"Cannot listen on {server.address}" in result.output

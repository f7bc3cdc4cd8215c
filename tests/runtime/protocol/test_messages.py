"""The typed protocol: encoding, unknown commands, the version check, and the size of a step's messages."""

import json
import socket

import msgspec
import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import AutoParallelError
from autoparallel.formats.buffer_layout import ShardRegion
from autoparallel.runtime import messages
from autoparallel.runtime.launch import rendezvous
from autoparallel.runtime.protocol.channel import Channel
from examples import transformer
from tests.support.launching import get_descendants
from tests.support.programs import write_mlp


class Unsupported(msgspec.Struct, tag=True):
    pass


def test_channel_reconstructs_each_message_from_its_changed_fields():
    regions = {"y": ShardRegion(0, "float32", [4], [[0, 2]], [2])}
    sequence = [
        messages.RunStep("a", ["y"], buffer_index=1, regions=regions, freed_keys=[3]),
        messages.RunStep("a", ["y"]),
        messages.RunStep("a", ["y"]),
        messages.StoreTensors(1),
        messages.EvaluateLoss(1),  # the same fields under another tag
        messages.LoadModel("not-utf-8-\udcff", "a"),
    ]
    first, second = socket.socketpair()
    with first, second:
        sender, receiver = Channel(first), Channel(second, messages.decode_message)
        for message in sequence:
            sender.send(message)
            received, _ = receiver.receive()
            assert type(received) is type(message)
            assert json.dumps(msgspec.to_builtins(received)) == json.dumps(msgspec.to_builtins(message))


def test_unknown_command_fails_and_the_worker_keeps_running(tmp_path):
    with ap.Session(write_mlp(tmp_path, tp=1)) as session:
        with pytest.raises(AutoParallelError, match=r"Rank 0 failed: .*does not support the command .*Unsupported"):
            session.executor.broadcast(Unsupported())
        assert session.executor.broadcast(messages.GetStatus())[0].threads >= 1
        assert session.executor.restart_count == 0


def test_worker_with_another_protocol_version_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(rendezvous, "PROTOCOL_VERSION", 999)
    before = get_descendants()
    with pytest.raises(AutoParallelError, match=rf"protocol version {messages.PROTOCOL_VERSION}, but .* uses 999"):
        ap.Session(write_mlp(tmp_path, tp=1))
    assert get_descendants() == before


def test_tied_step_does_not_resend_the_names_of_the_cache(tmp_path, monkeypatch):
    model, ties = transformer.build(cache=True, layers=4, width=32), {"present.*": "past_key_values.*"}
    ap.partition(model, "1").save(tmp_path)
    with ap.Session(tmp_path) as session:
        caches = [spec for spec in session.get_inputs() if spec.name.startswith("past")]
        tokens = [spec.name for spec in session.get_inputs() if spec not in caches]

        def build_feeds(length):
            return {name: np.ones((1, length if "mask" in name else 1), np.int64) for name in tokens}

        state = session.tie(ties)
        state.run(None, build_feeds(1) | {c.name: np.zeros((1, c.shape[1], 0, c.shape[3]), "f4") for c in caches})
        state.run(None, build_feeds(2))
        sent, send = [], socket.socket.sendall
        monkeypatch.setattr(socket.socket, "sendall", lambda self, data: sent.append(data) or send(self, data))
        state.run(None, build_feeds(3))
        assert b"state_keys" in sent[0] and b"past_key_values" not in sent[0] and b"present" not in sent[0]
        assert {shape[2] for shape in state.shapes.values()} == {3}

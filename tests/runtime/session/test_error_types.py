"""The type of a step's error tells a server whether the request is at fault."""

import numpy as np
import pytest

from autoparallel.errors import OperatorError, RestartError
from tests.support.graphs import parse_test_model
from tests.support.sessions import (
    LOOKUP_MODEL,
    assert_matches_reference,
    dispatch_request,
    make_lookup_feeds,
    open_session,
    suspend_workers,
    wait_until,
)


@pytest.mark.parametrize(("executor", "output_type"), [("native", 1), ("segments", 1), ("native", 16)])
def test_sequence_longer_than_the_position_table_is_an_operator_error(tmp_path, executor, output_type):
    model = parse_test_model(f"""(float[B,S] x, float[1,8] weight)
        => ({"float" if output_type == 1 else "bfloat16"}[B,S] y) {{
        start = Constant<value_ints=[0]>()  axis = Constant<value_ints=[1]>()  stop = Shape<start=1>(x)
        positions = Slice(weight, start, stop, axis)  total = Add(x, positions)
        y = Cast<to={output_type}>(total) }}""")
    with open_session(tmp_path, model, "1", executor=executor) as session:
        with pytest.raises(OperatorError, match="broadcast"):
            session.run(None, {"x": np.ones((1, 9), np.float32)})
        assert session.run(None, {"x": np.ones((1, 8), np.float32)})[0].shape == (1, 8)


@pytest.mark.parametrize("deleted_file", ["manifest.json", "*.onnx"])
def test_cancelled_job_is_not_aborted_if_the_ranks_cannot_restart(tmp_path, deleted_file):
    with open_session(tmp_path, LOOKUP_MODEL, "1") as session:
        executor = session.executor
        executor.aborts_cancelled_jobs = True
        next(tmp_path.glob(deleted_file)).unlink()
        with suspend_workers(session, 0):
            dispatch_request(session, make_lookup_feeds(1)).cancel()
            (entry,) = executor._dispatcher.in_flight
            wait_until(lambda: entry.abort_deadline)
            entry.abort_deadline = 1
            executor._wakeup.notify()
            wait_until(lambda: entry.abort_deadline > 1)
        assert_matches_reference(session.run(None, make_lookup_feeds(2)), LOOKUP_MODEL, make_lookup_feeds(2))
        executor._supervisor.connections.kill()
        with pytest.raises(RestartError):
            session.run(None, make_lookup_feeds(2))

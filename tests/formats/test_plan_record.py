import json
import random

import pytest

from autoparallel.errors import InputError
from autoparallel.formats.plan_record import PlanRecord
from autoparallel.report.explanation import explain
from autoparallel.report.layers import find_layers
from autoparallel.report.page import render_page
from autoparallel.report.terminal import format_explanation
from tests.support.plans import BRANCHES, get_record, plan_model


@pytest.fixture(scope="module")
def record():
    return get_record(plan_model(BRANCHES, "2x2"))


def test_round_trip_ignores_unknown_keys(record):
    document = json.loads(record.to_json())
    document["new"] = document["ops"]["new"] = [1]
    assert PlanRecord.from_json(json.dumps(document)) == record


def test_optional_keys_may_be_missing(record):
    document = json.loads(record.to_json())
    del document["stage_nanoseconds"], document["collectives"]["block"], document["collectives"]["target"]
    decoded = PlanRecord.from_json(json.dumps(document))
    assert decoded.stage_nanoseconds == []
    assert (
        decoded.collectives == [collective._replace(block=None, target=None) for collective in record.collectives] != []
    )


def test_mutated_entry_is_rejected_or_renders(record):
    rng, rejected_count = random.Random(0), 0
    for _ in range(300):
        container = document = json.loads(record.to_json())
        while True:
            key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
            if not (isinstance(container[key], (dict, list)) and container[key] and rng.random() < 0.9):
                break
            container = container[key]
        container[key] = rng.choice([None, -1, 0, 1, 10**6, "", "x", [], {}])
        try:
            mutated = PlanRecord.from_json(json.dumps(document))
        except InputError:
            rejected_count += 1
            continue
        assert format_explanation(explain(mutated, find_layers(mutated))) and render_page(mutated, "")
    assert rejected_count > 100

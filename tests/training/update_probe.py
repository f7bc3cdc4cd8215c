"""A `sitecustomize` module for ranks: it records whether each update writes into the buffers that it was given."""

import json
import os
import sys
from pathlib import Path

if "autoparallel.runtime.worker" in sys.orig_argv:
    from autoparallel.runtime.worker.training import TrainingRunner

    original_update = TrainingRunner.update

    def record_update(self, resident, coefficients):
        before = dict(resident)  # these references keep new tensors from reusing the addresses
        copies = {name: array.copy() for name, array in resident.items()}
        original_update(self, resident, coefficients)
        changed = [name for name, array in resident.items() if (array != copies[name]).any()]
        is_in_place = {name: resident[name].ctypes.data == before[name].ctypes.data for name in changed}
        with Path(__file__).with_name(f"{os.getpid()}.jsonl").open("a") as log:
            print(json.dumps(is_in_place), file=log)

    TrainingRunner.update = record_update

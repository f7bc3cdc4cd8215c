"""Runs one rank of an export in stock ONNX Runtime: `host.py DIRECTORY IN.npz...`. Rank 0 writes each IN.out.npz."""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

directory, *steps = map(Path, sys.argv[1:])
rank = int(os.environ["PMI_RANK"])
options = ort.SessionOptions()
options.intra_op_num_threads = 1
options.register_custom_ops_library(str(directory / "libautoparallel_ops.so"))
session = ort.InferenceSession(directory / f"rank{rank}.onnx", options)
for step in steps:
    feeds = np.load(step)
    results = session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})
    if rank == 0:
        np.savez(step.with_suffix(".out.npz"), **dict(zip((value.name for value in session.get_outputs()), results)))
assert "autoparallel" not in sys.modules

"""A small valid manifest."""

from autoparallel.formats.manifest import IOSpec, Manifest, StoredFile
from autoparallel.sharding import ProcessMesh

FILES = ("rank0.onnx", "rank0.startup.onnx", "rank1.onnx", "rank1.startup.onnx", "weights.data")
MANIFEST = Manifest(
    mesh=ProcessMesh("tp=2"),
    inputs=(IOSpec("x", "float32", ("B", 4), "_,tp", (0, 1)), IOSpec("history", None, None, "", (0, 1))),
    outputs=(IOSpec("y", "bfloat16", ("B + 1",), "_", (1,)),),
    size_inputs={"B": "size_of_B"},
    files=dict.fromkeys(FILES, StoredFile(0, 0, (0, 1))),
    plan={"seconds": 0.5},
)

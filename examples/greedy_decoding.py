"""Puts a decoder inside a greedy-decoding Loop, splits it over two ranks, and compares its tokens with the unsplit's.

The KV cache stays split by heads between iterations, and one call generates all tokens.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import autoparallel as ap

TOKENS = 32

# The decoder's nodes are inserted before these. A row that has stopped repeats the stop token until all rows have.
STEP = """
step (
    int64 trip, bool go, int64[batch_size, tokens_length] text, bool[batch_size, 1] stopped,
    int64[batch_size, sequence_length] input_ids, int64[batch_size, tokens_length] attention_mask,
    int64[batch_size, sequence_length] position_ids
) => (
    bool next_go, int64[batch_size, next_length] next_text, bool[batch_size, 1] next_stopped,
    int64[batch_size, 1] next_ids, int64[batch_size, next_length] next_mask, int64[batch_size, 1] next_positions
) {
    last_logits = Gather <axis = 1> (logits, last)
    best = ArgMax <axis = 2, keepdims = 0> (last_logits)
    next_ids = Where (stopped, stop_token, best)
    next_text = Concat <axis = 1> (text, next_ids)
    next_mask = Concat <axis = 1> (attention_mask, column_of_ones)
    last_positions = Gather <axis = 1> (position_ids, last)
    next_positions = Add (last_positions, one)
    next_stopped = Equal (next_ids, stop_token)
    stopped_flags = Cast <to = 6> (next_stopped)
    least_flag = ReduceMin <keepdims = 0> (stopped_flags)
    all_stopped = Cast <to = 9> (least_flag)
    next_go = Not (all_stopped)
}
"""

# The Loop and its empty caches are appended after these.
START = """
greedy_decoding (int64[batch_size, prompt_length] prompt, int64 max_new_tokens) => (int64[batch_size, length] tokens)
<int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] last = {-1}, int64[1] single = {1}, bool yes = {1}>
{
    prompt_shape = Shape (prompt)
    batch = Gather (prompt_shape, first)
    prompt_end = Gather (prompt_shape, one)
    column = Concat <axis = 0> (batch, single)
    column_of_ones = ConstantOfShape <value = int64[1] {1}> (column)
    none_stopped = ConstantOfShape <value = bool[1] {0}> (column)
    prompt_mask = ConstantOfShape <value = int64[1] {1}> (prompt_shape)
    counting = Range (zero, prompt_end, one)
    prompt_positions = Expand (counting, prompt_shape)
}
"""


def wrap_in_loop(decoder: onnx.ModelProto, stop_token: int) -> onnx.ModelProto:
    """Return a model from `prompt` and `max_new_tokens` to `tokens`: the prompt and its continuation.

    `decoder` is a `text-generation-with-past` export of Optimum, or `transformer.build(cache=True)`. Its weights stay
    in the outer graph, and the Loop's body captures them.
    """
    caches = [value for value in decoder.graph.input if value.name.startswith("past_key_values.")]
    if not caches:
        raise ValueError("the decoder has no past_key_values inputs: export it with --task text-generation-with-past")
    outputs = {value.name: value for value in decoder.graph.output}

    step = onnx.parser.parse_graph(STEP)
    body = helper.make_graph(
        [*decoder.graph.node, *step.node],
        step.name,
        [*step.input, *caches],
        [*step.output, *(outputs[cache.name.replace("past_key_values", "present")] for cache in caches)],
    )

    graph = onnx.parser.parse_graph(START)
    graph.initializer.extend(decoder.graph.initializer)
    graph.initializer.append(helper.make_tensor("stop_token", onnx.TensorProto.INT64, [], [stop_token]))
    carries = ["prompt", "none_stopped", "prompt", "prompt_mask", "prompt_positions"]
    for cache in caches:
        graph.node.extend(build_empty_cache(cache))
        carries.append(graph.node[-1].output[0])
    results = ["tokens", *(f"final.{value.name}" for value in body.output[2:])]
    graph.node.append(helper.make_node("Loop", ["max_new_tokens", "yes", *carries], results, "decode", body=body))
    return helper.make_model(
        graph, opset_imports=decoder.opset_import, ir_version=decoder.ir_version, functions=decoder.functions
    )


def build_empty_cache(cache: onnx.ValueInfoProto) -> list[onnx.NodeProto]:
    """Return the nodes that create a [batch, heads, 0, width] tensor."""
    name, tensor = f"empty.{cache.name}", cache.type.tensor_type
    _, heads, _, width = (dim.dim_value for dim in tensor.shape.dim)
    zero = helper.make_tensor("zero", tensor.elem_type, [1], [0])
    return [
        helper.make_node("Constant", [], [f"{name}.row"], value_ints=[heads, 0, width]),
        helper.make_node("Concat", ["batch", f"{name}.row"], [f"{name}.shape"], axis=0),
        helper.make_node("ConstantOfShape", [f"{name}.shape"], [name], value=zero),
    ]


def main() -> int:
    import transformer  # beside this script

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="default: a small random-weight decoder")
    parser.add_argument("--prompt", type=int, nargs="+", default=[40, 101, 7, 220], metavar="TOKEN")
    parser.add_argument("--stop-token", type=int, default=50256, help="default: GPT-2's end of text")
    arguments = parser.parse_args()
    decoder = onnx.load(arguments.model) if arguments.model else transformer.build(cache=True)
    feeds = {"prompt": np.array([arguments.prompt], np.int64), "max_new_tokens": np.array(TOKENS, np.int64)}

    with tempfile.TemporaryDirectory() as temporary_directory:
        path, output_directory = Path(temporary_directory, "loop.onnx"), Path(temporary_directory, "loop.tp2")
        onnx.save(wrap_in_loop(decoder, arguments.stop_token), path, save_as_external_data=True, location="loop.data")
        parts = ap.partition(path, mesh="tp=2")
        print(parts.summary)
        parts.save(output_directory)
        with ap.Session(output_directory, threads=1) as session:
            (split,) = session.run(None, feeds)
        (unsplit,) = onnxruntime.InferenceSession(path).run(None, feeds)

    start, are_equal = len(arguments.prompt), np.array_equal(split, unsplit)
    print("\nunsplit:  ", *unsplit[0, start:])
    print("two ranks:", *split[0, start:])
    print(f"The same {split.shape[1] - start} tokens." if are_equal else "The tokens DIFFER.")
    return 0 if are_equal else 1


if __name__ == "__main__":
    sys.exit(main())

"""Builds pipeline models and inspects their rank programs."""

from autoparallel.formats.communication import DOMAIN


def build_chain(layers, width=16, batch="B"):
    """Return the text of a model whose layer i computes `h{i+1}` from `h{i}` through `u{i}`, which is 4x as wide."""
    weights = "".join(f", float[{width},{4 * width}] w{i}a, float[{4 * width},{width}] w{i}b" for i in range(layers))
    nodes = (f"u{i} = MatMul(h{i}, w{i}a) r{i} = Relu(u{i}) h{i + 1} = MatMul(r{i}, w{i}b)" for i in range(layers))
    return f"(float[{batch},{width}] h0{weights}) => (float[{batch},{width}] h{layers}) {{ {' '.join(nodes)} }}"


def list_sends(parts):
    """Return the sender, the receiver and the value name of every Send."""
    nodes = (node for program in parts for node in program.main.graph.all_nodes())
    send_nodes = (node for node in nodes if (node.domain, node.op_type) == (DOMAIN, "Send"))
    return [(*node.attributes.get_ints("group"), node.inputs[0].name) for node in send_nodes]


def get_weight_names(program):
    return {name for name in program.main.graph.initializers if name.startswith("w")}


def list_op_types(program):
    return [node.op_type for node in program.main.graph.all_nodes()]


def get_names(values):
    return {value.name for value in values}


def get_stage(parts, name):
    return parts.context.dist_attr(name).stage

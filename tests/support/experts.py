"""Mixtures of experts, as PyTorch's exporters and onnxruntime-genai write them."""

import numpy as np

from tests.support.graphs import parse_test_model


def build_unfused_moe(layers=1, experts=4, flat_gates=False):
    """Return a model that routes each token to two experts. With `flat_gates`, gates are read at `2 * token + slot`."""
    weights, lines, x = [], ["shape = Shape(a)  x0 = Reshape(a, wflat)"], "x0"
    for n in range(layers):
        weights.append(f"float[16,{experts}] wr{n}")
        lines.append(f"""s{n} = MatMul({x}, wr{n})  p{n} = Softmax(s{n})  gates{n}, best{n} = TopK(p{n}, wtwo)
            hot{n} = OneHot(best{n}, wcount, wbits)  masks{n} = Transpose<perm=[2,1,0]>(hot{n})
            deep{n} = Unsqueeze(gates{n}, wtwo)
            every{n} = Reshape(gates{n}, wcolumn)""")
        total = x
        for e in range(experts):
            i = f"{n}_{e}"
            weights += [f"float[16,64] wu{i}", f"float[64,16] wd{i}"]
            by_pair = f"pair{i} = Concat<axis=1>(token{i}, slot{i})  g{i} = GatherND(deep{n}, pair{i})"
            by_sum = f"twice{i} = Mul(token{i}, wtwo)  at{i} = Add(twice{i}, slot{i})  g{i} = GatherND(every{n}, at{i})"
            lines.append(f"""e{i} = Constant<value_int={e}>()  mask{i} = Gather(masks{n}, e{i})
                found{i} = NonZero(mask{i})  list{i} = Transpose(found{i})
                slot{i}, token{i} = Split<axis=1, num_outputs=2>(list{i})  rows{i} = GatherND({x}, token{i})
                h{i} = MatMul(rows{i}, wu{i})  r{i} = Relu(h{i})  y{i} = MatMul(r{i}, wd{i})
                {by_sum if flat_gates else by_pair}  z{i} = Mul(y{i}, g{i})  wide{i} = Expand(token{i}, wrow)
                sum{i} = ScatterElements<reduction="add">({total}, wide{i}, z{i})""")
            total = f"sum{i}"
        x = total
    constants = {"wflat": [-1, 16], "wtwo": [2], "wbits": [0, 1], "wrow": [1, 16], "wcolumn": [-1, 1]}
    weights += [f"int64[{len(value)}] {name}" for name, value in constants.items()]
    text = f"(float[B,S,16] a, int64 wcount, {', '.join(weights)}) => (float[B,S,16] o) {{ {' '.join(lines)}"
    return parse_test_model(f"{text}  o = Reshape({x}, shape) }}", wcount=experts, **constants)


def build_fused_moe(experts=6, **initializers):
    text = f"""(float[B,S,16] a, float[16,{experts}] wr, float[{experts},128,16] w1, float[{experts},16,64] w2,
        float[{experts},16] wb, int64[2] wflat) => (float[B,S,16] o) {{
        scores = MatMul(a, wr)  r = Reshape(scores, wflat)
        y = com.microsoft.MoE<k=2, activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1>
            (a, r, w1, "", w2, wb)
        o = Add(a, y) }}"""
    return parse_test_model(text, wflat=np.array([-1, experts]), **initializers)

"""One small model of each kind, with its feeds, for tests on a device.

Each has two equal layers, one per pipeline stage, and few distinct ops: compiling shaders dominates a test's time.
"""

from tests.support.graphs import make_random_feeds, parse_test_model


def build_two_layers(inputs, outputs, weights, layer):
    """Build a model from `x0` to `x2`. In `weights` and `layer`, `#` is the layer index and `@` the next one."""

    def repeat_text(text, separator):
        return separator.join(text.replace("#", str(index)).replace("@", str(index + 1)) for index in range(2))

    signature = f"({inputs}, {repeat_text(weights, ', ')}) => ({outputs})"
    return parse_test_model(f"{signature} {{ {repeat_text(layer, ' ')} }}")


def build_convolutional():
    """ConvNeXt blocks. The provider's conversion to NHWC cancels their transposes."""
    model = build_two_layers(
        "float[B,8,4,4] x0",
        "float[B,8,4,4] x2",
        "float[8,1,3,3] wc#, float[8] wn#, float[8,64] wu#, float[64,8] wd#",
        """c# = Conv<group=8, pads=[1,1,1,1]>(x#, wc#)  t# = Transpose<perm=[0,2,3,1]>(c#)
        n# = LayerNormalization(t#, wn#)  u# = MatMul(n#, wu#)  a# = Relu(u#)  d# = MatMul(a#, wd#)
        r# = Transpose<perm=[0,3,1,2]>(d#)  x@ = Add(x#, r#)""",
    )
    return model, make_random_feeds(model, B=3)


def build_encoder():
    model = build_two_layers(
        "float[B,S,16] x0",
        "float[B,S,16] x2",
        "float[16] wn#, float[16,2048] wu#, float[2048,16] wd#",
        """k# = Transpose<perm=[0,2,1]>(x#)  s# = MatMul(x#, k#)  p# = Softmax(s#)  c# = MatMul(p#, x#)
        u# = MatMul(c#, wu#)  a# = Relu(u#)  d# = MatMul(a#, wd#)  r# = Add(x#, d#)
        x@ = LayerNormalization(r#, wn#)""",
    )
    return model, make_random_feeds(model, B=2, S=4)


def build_cached_decoder():
    caches = ", ".join(f"float[B,2,P,16] {name}" for name in ("pk0", "pv0", "pk1", "pv1"))
    model = build_two_layers(
        f"float[B,S,32] x0, int32[B] last_index, int32 total_length, {caches}",
        "float[B,S,32] x2, " + ", ".join(f"float[B,2,T,16] {name}" for name in ("nk0", "nv0", "nk1", "nv1")),
        "float[32,32] wq#, float[32,32] wk#, float[32,32] wv#, float[32,32] wo#",
        """q# = MatMul(x#, wq#)  k# = MatMul(x#, wk#)  v# = MatMul(x#, wv#)
        a#, nk#, nv# = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
            q#, k#, v#, pk#, pv#, last_index, total_length)
        o# = MatMul(a#, wo#)  x@ = Add(x#, o#)""",
    )
    return model, make_random_feeds(model, B=1, S=1, P=3, last_index=[3], total_length=4)


def build_fused():
    model = build_two_layers(
        "float[B,S,16] x0",
        "float[B,S,16] x2",
        "float[16] wn#, float[16,64] wu#, float[64] wb#, float[64,16] wd#",
        """u# = MatMul(x#, wu#)  a# = com.microsoft.BiasGelu(u#, wb#)  d# = MatMul(a#, wd#)
        x@ = com.microsoft.SkipLayerNormalization(d#, x#, wn#)""",
    )
    return model, make_random_feeds(model, B=2, S=4)


def build_quantized():
    model = build_two_layers(
        "float[B,S,64] x0",
        "float[B,S,64] x2",
        "uint8[64,2,16] wu#, float[128] wus#, uint8[64,2,16] wd#, float[128] wds#",
        """u# = com.microsoft.MatMulNBits<K=64, N=64, bits=4, block_size=32>(x#, wu#, wus#)  a# = Relu(u#)
        d# = com.microsoft.MatMulNBits<K=64, N=64, bits=4, block_size=32>(a#, wd#, wds#)  x@ = Add(x#, d#)""",
    )
    return model, make_random_feeds(model, B=1, S=1)


def build_control_flow():
    """An If inside a Loop."""
    model = build_two_layers(
        "float[B,16] x0, int64 trip_count, bool flag",
        "float[B,16] x2",
        "float[16,64] wu#, float[64,16] wd#",
        """x@ = Loop(trip_count, "", x#) <
            body = body# (int64 i#, bool c#, float[B,16] h#) => (bool e#, float[B,16] r#) {
            e# = Identity(c#)  u# = MatMul(h#, wu#)
            a# = If(flag) <then_branch = then# () => (float[B,64] p#) { p# = Relu(u#) },
                           else_branch = else# () => (float[B,64] n#) { n# = Neg(u#) }>
            d# = MatMul(a#, wd#)  r# = Add(h#, d#) }>""",
    )
    return model, make_random_feeds(model, B=2, trip_count=2, flag=True)


MODELS = {
    "convolutional": build_convolutional,
    "encoder": build_encoder,
    "cached_decoder": build_cached_decoder,
    "fused": build_fused,
    "quantized": build_quantized,
    "control_flow": build_control_flow,
}

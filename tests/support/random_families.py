"""Random graphs that mix the op families, to test halos, exchanges, guards and pipeline stages in combination."""

import numpy as np

from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.sharding.sizes import with_size
from tests.support.random_graphs import FLOAT, RandomGraphBuilder, make_random_case

MESHES = ["x=3", "x=2,y=2", "dp=2,tp=2", "tp=3", "pp=3", "pp=2,x=2", "pp=2,x=3", "2x2x2"]


def make_mixed_case(seed, edges=False):
    return make_random_case(seed, _MixedGraphBuilder, MESHES, edges)


class _MixedGraphBuilder(RandomGraphBuilder):
    def map_size(self, size, change):
        return change(size) if isinstance(size, int) else self.make_name("n")

    def to_image(self, x):
        """Return a value derived from `x` that has a batch, a static channel count, and one or two spatial dims."""
        if len(x.shape) in (3, 4) and isinstance(x.shape[1], int):
            return x
        shape = (x.shape[0], self.rng.choice([2, 3, 4]), x.shape[-1] if len(x.shape) == 2 else self.make_name("n"))
        flat = self.emit_node("Reshape", x, self.emit_shape(self.emit_size(x, 0), 1, -1))
        return self.emit_op(shape, "Mul", flat, self.make_weight(shape[1], 1))

    def add_convolution(self, x, axis):
        x, rng = self.to_image(x), self.rng
        batch, channels, *spatial_shape = x.shape
        kernel_size, stride, groups = rng.choice([1, 3, 5]), rng.choice([1, 1, 2]), rng.choice([1, channels])
        spatial_shape = [size if stride == 1 else self.map_size(size, lambda n: (n + 1) // 2) for size in spatial_shape]
        padding = rng.choice([{"pads": [kernel_size // 2] * 2 * len(spatial_shape)}, {"auto_pad": "SAME_UPPER"}])
        weights = (
            self.make_weight(channels, channels // groups, *[kernel_size] * len(spatial_shape)),
            self.make_weight(channels),
        )
        self.emit_op(
            (batch, channels, *spatial_shape),
            "Conv",
            x,
            *weights,
            group=groups,
            strides=[stride] * len(spatial_shape),
            **padding,
        )

    def add_transposed_convolution(self, x, axis):
        x = self.to_image(x)
        batch, channels, *spatial_shape = x.shape
        shape = (batch, channels, *(self.map_size(size, lambda n: 2 * n) for size in spatial_shape))
        kernel = self.make_weight(channels, channels, *[4] * len(spatial_shape))
        self.emit_op(
            shape, "ConvTranspose", x, kernel, strides=[2] * len(spatial_shape), pads=[1] * 2 * len(spatial_shape)
        )

    def add_pool(self, x, axis):
        x = self.to_image(x)
        op_type, count = self.rng.choice(["MaxPool", "AveragePool"]), len(x.shape) - 2
        self.emit_op(x.shape, op_type, x, kernel_shape=[3] * count, pads=[1] * 2 * count)

    def add_instance_norm(self, x, axis):
        x = self.to_image(x)
        self.emit_op(
            x.shape, "InstanceNormalization", x, self.make_weight(x.shape[1]), self.make_weight(x.shape[1]), epsilon=0.1
        )

    def add_resize(self, x, axis):
        region = self.make_constant([], np.float32) if self.opset < 13 else ""
        scales = self.make_constant(with_size((1,) * len(x.shape), axis, 2), np.float32)
        self.emit_op(
            with_size(x.shape, axis, self.map_size(x.shape[axis], lambda n: 2 * n)), "Resize", x, region, scales
        )

    def add_pad(self, x, axis):
        pads = self.make_constant([size for end in (1, 2) for size in with_size((0,) * len(x.shape), axis, end)])
        shape = with_size(x.shape, axis, self.map_size(x.shape[axis], lambda n: n + 3))
        self.emit_op(shape, "Pad", x, pads, mode=self.rng.choice(["constant", "edge"]))

    def add_scatter_at_argmax(self, x, axis):
        indices = self.emit_node("ArgMax", x, axis=axis)
        peak = self.emit_node("GatherElements", x, indices, axis=axis)
        self.emit_op(x.shape, "ScatterElements", x, indices, self.emit_node("Sin", peak), axis=axis)

    def add_top_k(self, x, axis):
        k = min(2, x.shape[axis]) if isinstance(x.shape[axis], int) else 1
        outputs = [self.make_value(with_size(x.shape, axis, k)).name, self.make_name("t")]
        self.emit_node("TopK", x, self.make_constant([k]), axis=axis, outputs=outputs)

    def add_compress(self, x, axis):
        """Keep the slices whose maximum is near the global maximum, so that the output's size depends on data."""
        if others := [dim for dim in range(len(x.shape)) if dim != axis]:
            inputs, attributes = self.make_axes(18, *others)
            peaks = self.emit_node("ReduceMax", x, *inputs, keepdims=0, **attributes)
            threshold = self.emit_node(
                "Sub", self.emit_node("ReduceMax", x, keepdims=0), self.make_constant(0.777, np.float32)
            )
            mask = self.emit_node("Greater", peaks, threshold)
            self.emit_op(with_size(x.shape, axis, self.make_name("n")), "Compress", x, mask, axis=axis)

    def add_quantized_product(self, x, axis):
        if isinstance(k := x.shape[-1], int) and len(x.shape) > 1:
            weight = self.make_constant(np.random.default_rng(k).integers(0, 100, (k, 4)), np.uint8, "w")
            quantized, scale, zero = outputs = [self.make_name("t") for _ in range(3)]
            self.emit_node("DynamicQuantizeLinear", x, outputs=outputs)
            sums = self.emit_node("MatMulInteger", quantized, weight, zero, self.make_constant(50, np.uint8))
            scale = self.emit_node("Mul", scale, self.make_constant(0.0123, np.float32))
            self.emit_op((*x.shape[:-1], 4), "Mul", self.emit_node("Cast", sums, to=FLOAT), scale)

    def add_attention(self, x, axis):
        if isinstance(k := x.shape[-1], int) and len(x.shape) == 3:
            heads = self.rng.randint(1, 3)
            weights = self.make_weight(k, 6 * heads), self.make_weight(6 * heads)
            self.emit_op((*x.shape[:2], 2 * heads), "Attention", x, *weights, num_heads=heads, domain=CONTRIB_DOMAIN)

    def add_noise_cancellation(self, x, axis):
        """The noise cancels only if all its consumers get the same random values."""
        noise = self.emit_node("RandomUniformLike", x)
        self.emit_op(x.shape, "Add", self.emit_node("Add", noise, x), self.emit_node("Neg", noise))

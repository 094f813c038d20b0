"""Takes the plugin through TensorRT's build-time calls, and prints the launch that it asks for.

`python -m tests.kernels.plugin_probe DTYPE N C H W`, with TensorRT 11's bindings on the path. The
part of the builder is played here: its symbolic integers are plain ones.
"""

import json
import operator
import sys
from types import SimpleNamespace

import tensorrt as trt

from trt_skin_kernels import NODE_ATTRIBUTES, OP_TYPE, plugin

OPERATIONS = {
    trt.DimensionOperation.SUM: operator.add,
    trt.DimensionOperation.PROD: operator.mul,
    trt.DimensionOperation.FLOOR_DIV: operator.floordiv,
}


class Expressions:
    """An IExprBuilder. TensorRT's expressions have no constructor, so these are empty shells."""

    def __init__(self):
        self.values = {}

    def constant(self, value):
        expression = trt.IDimensionExpr.__new__(trt.IDimensionExpr)
        self.values[expression] = value
        return expression

    def operation(self, operation, first, second):
        return self.constant(OPERATIONS[operation](self.values[first], self.values[second]))


class Extras(dict):
    """An ISymExprs: it takes items, and their number as an attribute."""


def create_plugin():
    """As the ONNX parser does, from what the node carries."""
    namespace = NODE_ATTRIBUTES["plugin_namespace"]
    requests = trt.QuickPluginCreationRequest
    request = requests.STRICT_AOT if NODE_ATTRIBUTES["aot"] else requests.STRICT_JIT
    creator = trt.get_plugin_registry().get_creator(OP_TYPE, "1", namespace)
    fields = trt.PluginFieldCollection([])
    return creator.create_plugin(OP_TYPE, namespace, fields, trt.TensorRTPhase.BUILD, request)


def describe_tensor(shape, dtype, dynamic_axes):
    tensor = trt.DynamicPluginTensorDesc()
    tensor.desc.dims = (*[-1] * dynamic_axes, *shape[dynamic_axes:])
    tensor.min, tensor.opt, tensor.max = (1, *shape[1:]), shape, shape
    tensor.desc.type, tensor.desc.format = dtype, trt.TensorFormat.LINEAR
    return tensor


def probe(shape, dtype):
    plugin.register()
    plugin.register()
    instance, expressions = create_plugin(), Expressions()
    dimensions = [[expressions.constant(length) for length in shape]] * 4
    tensors = [describe_tensor(shape, dtype, dynamic_axes) for dynamic_axes in (4, 1, 1, 0, 1)]

    output_types = instance.get_output_data_types([dtype] * 4, [len(shape)] * 4)
    instance.get_output_shapes(dimensions, [], expressions)
    formats = instance.get_supported_format_combinations(tensors, 4)
    instance.set_tactic(0)
    launch, extras = SimpleNamespace(), Extras()
    instance.get_launch_params(dimensions, tensors, 4, launch, extras, expressions)
    descriptions = [tensor.desc for tensor in tensors]
    name, ptx = instance.get_kernel(descriptions[:4], descriptions[4:])

    (output,) = instance.output_descs
    return {
        "output_types": [kind.name for kind in output_types],
        "output_shape": [expressions.values[length._expr] for length in output.shape_expr],
        "formats": [entry.format.name for entry in formats],
        "kernel": name,
        "ptx": ptx.decode(),
        "launch": {key: expressions.values[value.expr] for key, value in vars(launch).items()},
        "extras": [[x.dtype.name, expressions.values[x.expr]] for x in extras.values()],
    }


if __name__ == "__main__":
    del trt.ISymExpr.expr, trt.ISymExpr.dtype  # write-only properties; plain attributes read back
    print(json.dumps(probe([int(x) for x in sys.argv[2:]], getattr(trt, sys.argv[1]))))

"""Converts a JAX script's `play` to ONNX nodes, one traced primitive at a time.

It knows the primitives of dense layers, convolutions, normalisation and the usual activations, and refuses any other
by name. jax2onnx would know more, but it needs flax.nnx, which does not import with JAX 0.12.
"""

import math
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from ..runtime.errors import BadInput
from .graph_builder import Graph

Value = str | np.ndarray  # the name of a node's output, or a constant
SAME_NAME = "abs add and cos div erf exp log max min mul neg not or pow sign sin sqrt sub tanh"
ALIKE = {name: name.title() for name in SAME_NAME.split()}
ALIKE |= {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}
ALIKE |= {"logistic": "Sigmoid", "copy": "Identity", "stop_gradient": "Identity"}
REDUCTIONS = {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin", "reduce_sum": "ReduceSum"}
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}  # and where their body is


def integers(values: Sequence[Any]) -> np.ndarray:
    """A size that depends on the batch's becomes -1."""
    return np.array([-1 if jax.export.is_symbolic_dim(value) else value for value in values], np.int64)


def matrix_product(graph: Graph, operands: list[Value], ranks: list[int], dimensions: Any) -> str:
    (left_summed, right_summed), (left_shared, right_shared) = dimensions
    if (*left_summed, *right_summed, *left_shared) == (ranks[0] - 1, 0) and ranks[1] <= 2:
        return graph("MatMul", *operands)
    left, right = list(string.ascii_lowercase[: ranks[0]]), list(string.ascii_lowercase[-ranks[1] :])
    for ours, theirs in zip((*left_summed, *left_shared), (*right_summed, *right_shared), strict=True):
        right[theirs] = left[ours]
    result = [left[axis] for axis in left_shared] + [axis for axis in left + right if (left + right).count(axis) == 1]
    return graph("Einsum", *operands, equation=f"{''.join(left)},{''.join(right)}->{''.join(result)}")


def convolution(graph: Graph, operands: list[Value], params: dict[str, Any]) -> str:
    """ONNX has channels first, and JAX says where each axis is."""
    images_axes, kernel_axes, result_axes = params["dimension_numbers"]
    before, after = zip(*params["padding"], strict=True)
    result = graph(
        "Conv",
        graph("Transpose", operands[0], perm=images_axes),
        graph("Transpose", operands[1], perm=kernel_axes),
        strides=params["window_strides"],
        pads=before + after,
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph("Transpose", result, perm=np.argsort(result_axes).tolist())


def is_fixed(equation: Any, operands: list[Value]) -> bool:
    """Whether its results depend neither on the observations nor on how many there are."""
    sizes = [size for variable in equation.outvars for size in variable.aval.shape]
    is_constant = bool(operands or sizes) and not any(isinstance(operand, str) for operand in operands)
    return is_constant and not any(map(jax.export.is_symbolic_dim, sizes))


def takes_alike_from_each_row(equation: Any, operands: list[Value], batch: Any) -> bool:
    """Whether a gather is one like `x[:, 2:]`, which is how JAX indexes a batch of unknown size."""
    axes, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    return not isinstance(operands[1], str) and sizes[0] == batch and 0 in axes.offset_dims


def from_each_row(graph: Graph, equation: Any, operands: list[Value]) -> str:
    """JAX gathers from a row of numbered places, which tells ONNX which places to take."""
    shape, params = equation.invars[0].aval.shape[1:], equation.params
    size = math.prod(shape)
    places = np.arange(size, dtype=np.int32).reshape(1, *shape)
    for_one = {"slice_sizes": (1, *params["slice_sizes"][1:]), "mode": params["mode"], "fill_value": size}
    taken = jax.lax.gather(places, np.asarray(operands[1]), params["dimension_numbers"], **for_one)
    rows = graph("Reshape", operands[0], integers([-1, size]))
    return graph("Gather", rows, np.asarray(taken, np.int64)[0], axis=1)


class Translator:
    def __init__(self, graph: Graph, inputs: str, batch: Any) -> None:
        self.graph, self.inputs, self.batch = graph, inputs, batch

    def program(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

        def read(variable: Any) -> Value:
            if jax.dtypes.issubdtype(variable.aval.dtype, jax.dtypes.prng_key):
                raise BadInput("the script's play draws random numbers, which the export cannot convert")
            value = variable.val if isinstance(variable, Literal) else values[variable]
            return value if isinstance(value, str) else np.asarray(value, variable.aval.dtype)

        for equation in jaxpr.eqns:
            results = self.equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def equation(self, equation: Any, operands: list[Value]) -> Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            return self.program(params[CALLS[name]], operands)
        if is_fixed(equation, operands):
            results = equation.primitive.bind(*operands, **params)
            return results if equation.primitive.multiple_results else [results]
        if name == "split":
            ends, axis = np.cumsum(params["sizes"]), [params["axis"]]
            spans = zip(ends - params["sizes"], ends, strict=True)
            return [self.graph("Slice", operands[0], *map(integers, ([start], [end], axis))) for start, end in spans]
        return [self.primitive(equation, operands)]

    def shape(self, sizes: Sequence[Any]) -> Value:
        """Each size is a number, or a multiple of the batch's."""
        multiples = integers([size // self.batch if jax.export.is_symbolic_dim(size) else 0 for size in sizes])
        if not multiples.any():
            return integers(sizes)
        batch = self.graph("Shape", self.inputs, end=1)
        return self.graph("Add", self.graph("Mul", batch, multiples), integers(sizes).clip(0))

    def primitive(self, equation: Any, operands: list[Value]) -> str:
        graph, name, params = self.graph, equation.primitive.name, equation.params
        result = equation.outvars[0].aval
        match name:
            case _ if name in ALIKE:
                return graph(ALIKE[name], *operands)
            case _ if name in REDUCTIONS:
                axes = integers(params["axes"])
                return graph(REDUCTIONS[name], *operands, axes, keepdims=0, noop_with_empty_axes=1)
            case "argmax" | "argmin":
                operator = "ArgMax" if name == "argmax" else "ArgMin"
                return graph.cast(graph(operator, *operands, axis=int(params["axes"][0]), keepdims=0), result.dtype)
            case "ne":
                return graph("Not", graph("Equal", *operands))
            case "rsqrt":
                return graph("Reciprocal", graph("Sqrt", *operands))
            case "square" | "integer_pow":
                return graph("Pow", *operands, np.array(params.get("y", 2), result.dtype))
            case "log1p":
                return graph("Log", graph("Add", *operands, np.ones((), result.dtype)))
            case "expm1":
                return graph("Sub", graph("Exp", *operands), np.ones((), result.dtype))
            case "erfc":
                return graph("Sub", np.ones((), result.dtype), graph("Erf", *operands))
            case "select_n" if len(operands) == 3:
                return graph("Where", graph.cast(operands[0], bool), operands[2], operands[1])
            case "convert_element_type":
                return graph.cast(operands[0], result.dtype)
            case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
                return graph("Reshape", *operands, integers(result.shape))
            case "broadcast_in_dim":
                new_axes = [axis for axis in range(result.ndim) if axis not in params["broadcast_dimensions"]]
                padded = graph("Unsqueeze", *operands, integers(new_axes)) if new_axes else operands[0]
                return graph("Expand", padded, self.shape(result.shape))
            case "transpose":
                return graph("Transpose", *operands, perm=integers(params["permutation"]).tolist())
            case "concatenate":
                return graph("Concat", *operands, axis=params["dimension"])
            case "slice":
                starts, ends = self.shape(params["start_indices"]), self.shape(params["limit_indices"])
                strides = integers(params["strides"] or [1] * result.ndim)
                return graph("Slice", *operands, starts, ends, integers(range(result.ndim)), strides)
            case "gather" if takes_alike_from_each_row(equation, operands, self.batch):
                return from_each_row(graph, equation, operands)
            case "dot_general":
                ranks = [variable.aval.ndim for variable in equation.invars]
                return matrix_product(graph, operands, ranks, params["dimension_numbers"])
            case "conv_general_dilated" if set(params["lhs_dilation"]) == {1}:
                return convolution(graph, operands, params)
        raise BadInput(f"the script's play uses JAX's {name}, which the export cannot convert")


def add_play(graph: Graph, examples: Mapping[str, np.ndarray], play: Callable, agent: Any) -> list[str]:
    """`examples` has the name of each input, and a batch of it."""
    (batch,) = jax.export.symbolic_shape("batch")
    any_batches = [jax.ShapeDtypeStruct((batch, *example.shape[1:]), example.dtype) for example in examples.values()]
    try:
        program = jax.make_jaxpr(lambda *inputs: play(agent, *inputs))(*any_batches)
    except (TypeError, ValueError, IndexError) as error:  # it has played already, so it is the tracing that fails
        first_line = str(error).partition("\n")[0]
        raise BadInput(f"JAX cannot trace the script's play for a batch of any size ({first_line})") from error
    names = list(examples)
    return [graph("Identity", result) for result in Translator(graph, names[0], batch).program(program, names)]

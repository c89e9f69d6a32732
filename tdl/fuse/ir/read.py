"""Stage 1: lower a traced JAX function to StableHLO, and read that as a graph."""

import functools
import re
from typing import Any

import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from tdl.fuse.hints import BLANK
from tdl.fuse.ir.graph import DTYPES, Block, Op, Unsupported, Var

_DIMENSION_NUMBERS = {
    "gather": ("dimension_numbers", stablehlo.GatherDimensionNumbers),
    "scatter": ("scatter_dimension_numbers", stablehlo.ScatterDimensionNumbers),
    "convolution": ("dimension_numbers", stablehlo.ConvDimensionNumbers),
    "dot_general": ("dot_dimension_numbers", stablehlo.DotDimensionNumbers),
}


def read(traced: Any) -> Block:
    """The main function of `jax.jit(f).trace(...)`. A call holds its callee in `attrs`."""
    if traced.jaxpr.effects:
        effects = ", ".join(sorted(type(effect).__name__ for effect in traced.jaxpr.effects))
        raise Unsupported(f"the fused engine cannot run side effects: {effects}")
    try:
        # On any machine, this platform gives Threefry as plain integer arithmetic.
        lowered = traced.lower(lowering_platforms=("cuda",))
    except Exception:
        # Only library calls need the plugin. Lowered for the host, they can at least be named.
        lowered = traced.lower()
    module = lowered.compiler_ir("stablehlo")
    with module.context:
        _register_passes()
        pipeline = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
        passmanager.PassManager.parse(pipeline).run(module.operation)
        return _Reader(module).function("main")


_register_passes = functools.cache(stablehlo.register_stablehlo_passes)


class _Reader:
    def __init__(self, module: Any) -> None:
        self.sources = {f.attributes["sym_name"].value: f for f in module.body.operations}
        self.functions: dict[str, Block] = {}
        self.vars: dict[Any, Var] = {}

    def function(self, name: str) -> Block:
        if name not in self.functions:
            self.functions[name] = self.block(self.sources[name].regions[0])
        return self.functions[name]

    def block(self, region: Any) -> Block:
        source = region.blocks[0]
        args = [self.define(value) for value in source.arguments]
        *ops, end = [self.op(op.operation) for op in source.operations]
        return Block(args, ops, end.operands)

    def define(self, value: Any) -> Var:
        kind = value.type
        tensor = isinstance(kind, ir.RankedTensorType)
        var = Var(tuple(kind.shape), str(kind.element_type)) if tensor else Var((), str(kind))
        self.vars[value] = var
        return var

    def op(self, source: Any) -> Op:
        name, raw = source.name.partition(".")[2], source.attributes
        operands = [self.vars[value] for value in source.operands]
        regions = [self.block(region) for region in source.regions]
        op = Op(name, operands, [self.define(value) for value in source.results], {}, regions)
        if name == "composite" and raw["name"].value == BLANK:
            op.name = "blank"
        elif name in ("call", "composite"):
            callee = raw["callee" if name == "call" else "decomposition"].value
            op.name, op.attrs = "call", {"callee": self.function(callee)}
        elif name == "custom_call":
            op.name = raw["call_target_name"].value
        elif name == "get_dimension_size":
            size = np.array(operands[0].shape[raw["dimension"].value], np.int32)
            op = Op("constant", [], op.results, {"value": size})
        elif name == "constant":
            op.attrs = {"value": _array(raw["value"], op.result.dtype)}
        else:
            op.attrs = {key: _attribute(raw[key]) for key in raw}
            if name in _DIMENSION_NUMBERS:
                key, kind = _DIMENSION_NUMBERS[name]
                op.attrs |= _fields(kind(raw[key]))
        return op


def _array(attribute: Any, dtype: str) -> np.ndarray | None:
    """A constant's elements, or its one element if all are the same."""
    if dtype not in DTYPES:
        return None
    if attribute.is_splat:
        return np.array(attribute.get_splat_value().value).astype(DTYPES[dtype])
    return np.array(attribute, DTYPES[dtype])


def _attribute(attribute: Any) -> Any:
    if isinstance(attribute, ir.IntegerAttr | ir.BoolAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.DenseIntElementsAttr):
        return tuple(attribute[i] for i in range(len(attribute)))
    text = str(attribute)
    enum = re.fullmatch(r"#stablehlo<\w+ (\w+)>|#stablehlo\.\w+<(\w+)>", text)
    return enum[1] or enum[2] if enum else text


def _fields(numbers: Any) -> dict[str, Any]:
    names = [
        name for name in dir(numbers) if name.endswith(("_dim", "_dims", "_map", "sion", "sions"))
    ]
    values = {name: getattr(numbers, name) for name in names}
    return {name: x if isinstance(x, int) else tuple(x) for name, x in values.items()}

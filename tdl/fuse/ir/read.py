"""Stage 1: read a traced JAX function's StableHLO as a graph."""

import re
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from tdl.fuse.hints import BLANK
from tdl.fuse.ir.graph import DTYPES, Block, Op, Var
from tdl.fuse.ir.lower import lower

_DIMENSION_NUMBERS = {
    "gather": ("dimension_numbers", stablehlo.GatherDimensionNumbers),
    "scatter": ("scatter_dimension_numbers", stablehlo.ScatterDimensionNumbers),
    "convolution": ("dimension_numbers", stablehlo.ConvDimensionNumbers),
    "dot_general": ("dot_dimension_numbers", stablehlo.DotDimensionNumbers),
}


def read(traced: Any, platform: str) -> Block:
    """The main function of `jax.jit(f).trace(...)`. A call holds its callee in `attrs`."""
    module = lower(traced, platform)
    with module.context:
        return _Reader(module).function("main")


class _Reader:
    def __init__(self, module: Any) -> None:
        self.sources = {f.attributes["sym_name"].value: f for f in module.body.operations}
        self.functions: dict[str, Block] = {}
        self.vars: dict[Any, Var] = {}
        self.within = ""
        """The innermost function that has a name which a user would know."""

    def function(self, name: str) -> Block:
        if name not in self.functions:
            outer, plain = self.within, re.sub(r"_\d+$", "", name)
            if not plain.startswith(("_", "<")) and plain not in ("main", "closed_call"):
                self.within = plain
            self.functions[name] = self.block(self.sources[name].regions[0])
            self.within = outer
        return self.functions[name]

    def origin(self, location: Any, default: str) -> str:
        """JAX locates an operation by a path that ends in its primitive."""
        while isinstance(location, ir.CallSiteLoc):
            location = location.callee
        name = getattr(location, "name_str", "").rpartition("/")[2].rstrip(":") or default
        return f"{name} (in {self.within})" if self.within not in ("", name) else name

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
        op.origin = self.origin(source.location, name)
        if name == "composite" and raw["name"].value == BLANK:
            op.name = "blank"
        elif name in ("call", "composite"):
            callee = raw["callee" if name == "call" else "decomposition"].value
            op.name, op.attrs = "call", {"callee": self.function(callee)}
        elif name == "custom_call":
            op.name = raw["call_target_name"].value
            if routine := re.fullmatch(r"lapack_(\w+)_ffi", op.name):
                options = {x.name: _attribute(x.attr) for x in raw["mhlo.backend_config"]}
                op.name, op.attrs = "lapack", {"routine": routine[1], **options}
        elif name == "get_dimension_size":
            size = np.array(operands[0].shape[raw["dimension"].value], np.int32)
            op = Op("constant", [], op.results, {"value": size})
        elif name == "constant" and op.result.dtype.startswith("complex"):
            op.attrs = {"value": _complex_array(source.get_asm(use_local_scope=True), op.result)}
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


def _complex_array(text: str, var: Var) -> np.ndarray:
    """MLIR's bindings give these only as text: as bytes, or as pairs of decimals or of bits."""
    dtype = DTYPES[var.dtype]
    text, part = text.partition("dense")[2].partition(" : ")[0], np.finfo(dtype).dtype
    if raw := re.fullmatch(r'<"0x(\w*)">', text):
        values = np.frombuffer(bytes.fromhex(raw[1]), dtype)
    else:
        words = [x for pair in re.findall(r"\((.*?), ?(.*?)\)", text) for x in pair]
        bits = np.dtype(f"u{part.itemsize}").type
        parts = [bits(int(x, 16)).view(part) if "x" in x else part.type(x) for x in words]
        values = np.array(parts, part).view(dtype)
    return values.reshape(() if values.size == 1 else var.shape)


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

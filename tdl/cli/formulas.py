"""Arithmetic on the values of axes, for ties in TOML files. The text is never executed."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from tdl.core import checks
from tdl.sweeps import Tied


def _power(x: Any, y: Any) -> Any:
    rough = math.pow(x, y)  # Overflows at once, where whole numbers would grow without end.
    return x**y if abs(rough) < 2**53 else rough


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: _power,
    ast.USub: operator.neg,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    f.__name__: f for f in (min, max, round, math.sqrt, math.exp, math.log)
}


def parse(text: str) -> Tied:
    """The tie that a formula such as "c / value.features.tilings" stands for."""
    names: dict[str, None] = {}

    def term(node: ast.expr) -> Callable[[dict[str, Any]], Any]:
        match node:
            case ast.Constant(int() | float() as number):
                return lambda _: number
            case ast.Name() | ast.Attribute() if _is_path(node):
                names[name := ast.unparse(node)] = None
                return lambda values: values[name]
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                function, parts = OPERATORS[type(op)], [term(left), term(right)]
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                function, parts = OPERATORS[type(op)], [term(operand)]
            case ast.Call(ast.Name(called), arguments, []) if called in FUNCTIONS:
                function, parts = FUNCTIONS[called], list(map(term, arguments))
            case _:
                raise ValueError(
                    f"a formula cannot hold {ast.unparse(node)!r}, but only numbers, paths, "
                    f"+ - * / // **, and {', '.join(FUNCTIONS)}"
                )
        return lambda values: function(*(part(values) for part in parts))

    try:
        whole = term(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError):
        raise ValueError(f'{text!r} is not a formula, as "c / tilings" is') from None

    def formula(*values: Any) -> Any:
        for name, value in zip(names, values, strict=True):
            checks.finite(name, value)
        return whole(dict(zip(names, values, strict=True)))

    return Tied(formula, *names)


def _is_path(node: ast.expr) -> bool:
    return _is_path(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)

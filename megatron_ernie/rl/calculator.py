"""The calculator environment. It parses arithmetic: nothing that the model writes is ever run."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

OPEN, CLOSE = "<calc>", "</calc>"
LONGEST = 200
"""Characters in an expression. It bounds the depth of brackets too."""
MOST_BITS = 256
"""In the numerator and the denominator of any value on the way."""

_NUMBER = re.compile(r"\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+", re.ASCII)
_OPERATORS: dict[type[ast.AST], Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def reply(turn: str, _: dict[str, Any]) -> str:
    """To a turn that ends with `<calc>3*(4+5)</calc>`, `<result>27</result>`. A mistake is told to the model."""
    _before, opened, expression = turn.removesuffix(CLOSE).rpartition(OPEN)
    try:
        result = _spell(calculate(expression)) if opened else f"error: no {OPEN}"
    except ValueError as error:
        result = f"error: {error}"
    except ZeroDivisionError:
        result = "error: division by zero"
    return f"<result>{result}</result>"


def calculate(expression: str) -> Fraction:
    """Decimal numbers, brackets, + - * /, and whole powers with ^ or **."""
    if len(expression) > LONGEST:
        raise ValueError("too long")
    if not re.fullmatch(r"[\d\s.,()+*/^-]*", expression, re.ASCII):
        raise ValueError("not arithmetic")
    # As strings, numbers reach `Fraction` unrounded.
    source = _NUMBER.sub(lambda number: f"('{number[0].replace(',', '')}')", " ".join(expression.split()))
    try:
        return _evaluate(ast.parse(source.replace("^", "**"), mode="eval").body)
    except SyntaxError as error:
        raise ValueError("not arithmetic") from error


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(str(number)):
            value = Fraction(number)
        case ast.UnaryOp(sign, operand):
            value = _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            first, second = _evaluate(left), _evaluate(right)
            if isinstance(operation, ast.Pow) and (second.denominator != 1 or abs(second) > MOST_BITS):
                raise ValueError("the power is too large, or not whole")
            value = _OPERATORS[type(operation)](first, second)
        case _:
            raise ValueError("not arithmetic")
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MOST_BITS:
        raise ValueError("too large")
    return value


def _spell(value: Fraction) -> str:
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"

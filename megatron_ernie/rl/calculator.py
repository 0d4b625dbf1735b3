"""The calculator environment. It parses arithmetic: nothing that the model writes is ever run."""

import operator
import re
from collections import deque
from collections.abc import Callable
from fractions import Fraction
from typing import Any

OPEN, CLOSE = "<calc>", "</calc>"
LONGEST = 200
"""Characters in an expression. It bounds the depth of brackets too."""
MOST_BITS = 256
"""In the numerator and the denominator of any value on the way."""

_TOKEN = re.compile(r"\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+|\*\*|\S", re.ASCII)
_LEVELS: tuple[dict[str, Callable[[Fraction, Fraction], Fraction]], ...] = (
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": operator.truediv},
)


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
    tokens = deque([*_TOKEN.findall(expression), ""])
    value = _chain(tokens, 0)
    if tokens[0]:
        raise ValueError("not arithmetic")
    return value


def _chain(tokens: deque[str], level: int) -> Fraction:
    """Operands that the operators of one level join, from the left."""
    if level == len(_LEVELS):
        return _power(tokens)
    value = _chain(tokens, level + 1)
    while tokens[0] in _LEVELS[level]:
        value = _bounded(_LEVELS[level][tokens.popleft()](value, _chain(tokens, level + 1)))
    return value


def _power(tokens: deque[str]) -> Fraction:
    token = tokens.popleft()
    if token in ("-", "+"):
        return _power(tokens) * (-1 if token == "-" else 1)
    if token == "(":
        value = _chain(tokens, 0)
        if tokens.popleft() != ")":
            raise ValueError("not arithmetic")
    elif token.isascii() and token[-1:].isdigit():
        value = _bounded(Fraction(token.replace(",", "")))
    else:
        raise ValueError("not arithmetic")
    if tokens[0] not in ("^", "**"):
        return value
    tokens.popleft()
    exponent = _power(tokens)
    if exponent.denominator != 1 or abs(exponent) > MOST_BITS:
        raise ValueError("the power is too large, or not whole")
    return _bounded(value**exponent.numerator)


def _bounded(value: Fraction) -> Fraction:
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MOST_BITS:
        raise ValueError("too large")
    return value


def _spell(value: Fraction) -> str:
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"

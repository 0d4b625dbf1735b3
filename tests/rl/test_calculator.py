import pytest

from megatron_ernie.rl.calculator import reply


def result(expression):
    return reply(f"So <calc>1</calc>, and <calc>{expression}</calc>", {}).removeprefix("<result>")[:-9]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("3*(4+5)", "27"), ("2+3*4", "14"), ("10-3-2", "5"), ("24/4/2", "3"), ("-2^2", "-4"), ("2**3**2", "512"),
        ("2^-1", "0.5"), (" 0.1 + .2 ", "0.3"), ("1,250*2", "2500"), ("1/3", "0.333333333333"), ("3--2", "5"),
        ("(" * 99 + "1" + ")" * 99, "1"),
    ],
)  # fmt: skip
def test_it_does_arithmetic(expression, expected):
    assert result(expression) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "", "1+", "(1", "1)", "1 2", "1/0", "0^-1", "abs(1)", "x", "1e9", "\N{SUPERSCRIPT TWO}", "9^9^9", "2^0.5",
        "(9^80)^80", "9" * 100, "1+" * 200 + "1", "(" * 200, "-" * 200, "4//2", "2(3)", "...", "1,2",
    ],
)  # fmt: skip
def test_anything_else_gets_an_error_for_the_model_to_read(expression):
    assert result(expression).startswith("error: ")

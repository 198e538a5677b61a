"""Values that act like Python's numbers, and tell their environment what a program relies on."""

import sys
from numbers import Integral, Number
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

from dimwise.errors import DivisionByZeroError, InputError, UndefinedError
from dimwise.expr import infix, operators
from dimwise.expr.functions import FUNCTIONS, apply
from dimwise.expr.logic import at_least
from dimwise.expr.node import CONST, FLOAT, INT, TRUE, Expr, Value
from dimwise.shapes import preconditions

MAX_REMEMBERED: Final = 20_000

# What the other operand is, in the key of a remembered result.
_VALUE_ON_RIGHT: Final = 0
_INT_ON_RIGHT: Final = infix.MAX_CODE
_INT_ON_LEFT: Final = 2 * infix.MAX_CODE
_KEYS: Final = 4 * infix.MAX_CODE


@mypyc_attr(weakrefs=True)
class Environment:
    """What values need of their `ShapeEnv`."""

    def __init__(self) -> None:
        self._serial = 0
        self._remembering: list[SymValue] = []

    def hint(self, value: object) -> Any:
        raise NotImplementedError

    def _branch(self, value: SymValue, *, otherwise: bool | None) -> bool:
        raise NotImplementedError

    def _specialize(self, value: SymValue) -> Any:
        raise NotImplementedError

    def _require(self, p: Expr, note: str) -> bool:
        raise NotImplementedError

    def _is_recording(self) -> bool:
        """Whether what is relied on now will still hold later, so that it may be remembered."""
        raise NotImplementedError

    def _remember(self, owner: SymValue, key: int, result: SymValue) -> None:
        """Keeps memory flat: once values remember too many results, they all forget."""
        if len(self._remembering) >= MAX_REMEMBERED:
            for value in self._remembering:
                value._results = None
            self._remembering = []
        self._remembering.append(owner)
        results = owner._results
        if results is None:
            results = owner._results = {}
        results[key] = result


@final
class SymValue(Value):
    """An integer, boolean or float `expr` of a ShapeEnv, `env`.

    Arithmetic and comparison stay symbolic, and guard only that they do not raise. `bool()`,
    `int()`, `float()`, `hash()` and use as an index guard on the value.
    """

    def __init__(self, env: Environment, expr: Expr) -> None:
        self._env: Final = env
        self.expr: Final = expr
        self._serial: Final = env._serial
        env._serial += 1
        # Every layer of a model repeats the same few operations and branches.
        self._results: dict[int, SymValue] | None = None
        self._truth: bool | None = None
        self._concrete: Any = None

    @property
    def env(self) -> Any:
        """The `ShapeEnv` that made it."""
        return self._env

    @property
    def hint(self) -> Any:
        """The value in the traced run; None if it depends on data."""
        return self._env.hint(self)

    def node(self) -> Expr:
        return self.expr

    def _require_env(self, env: Environment) -> None:
        if self._env is not env:
            raise InputError(f"{str(self)[:80]} belongs to another ShapeEnv")

    def _holds(self, p: Expr, note: str) -> bool:
        return p is TRUE or self._env._require(p, note)

    def lift(self, result: Expr, operands: list[object]) -> Any:
        for operand in operands:
            if isinstance(operand, SymValue):
                operand._require_env(self._env)
        if not self._holds(preconditions.function_of_one(result), "the domain of a function"):
            x = self._fixed(result.args[0])
            # Python's own roundings raise its own errors; the other functions are ours.
            number = (
                FUNCTIONS[result.name].compute(x) if result.sort == INT else apply(result.name, [x])
            )
            result = operators.as_expr(number)
        return SymValue(self._env, result)

    def combine(self, operator: int, left: object, right: object) -> Any:
        other = right if left is self else left
        if isinstance(other, SymValue) and other._env is self._env and left is self:
            key = other._serial * _KEYS + _VALUE_ON_RIGHT + operator
        elif isinstance(other, int) and not isinstance(other, bool):
            key = other * _KEYS + (_INT_ON_RIGHT if left is self else _INT_ON_LEFT) + operator
        else:
            return self._combine_with_any(operator, left, right, other)
        results = self._results
        if results is not None:
            found = results.get(key)
            if found is not None:
                return found
        result = self._binary(operator, operators.as_expr(left), operators.as_expr(right))
        if isinstance(result, SymValue) and self._env._is_recording():
            self._env._remember(self, key, result)
        return result

    def _combine_with_any(self, operator: int, left: object, right: object, other: object) -> Any:
        if isinstance(other, SymValue):
            other._require_env(self._env)
        elif not isinstance(other, (Value, int)) and type(other) is not float:
            if not isinstance(other, Number) and not hasattr(other, "__array_interface__"):
                return NotImplemented
            # NumPy's numbers wrap and round in ways of their own, but compare integers exactly.
            is_exact = isinstance(other, Integral) and self.expr.sort == INT
            if not (is_exact and infix.compares(operator)):
                return infix.INFIX[operator].compute(_concrete(left), _concrete(right))
        return self._binary(operator, operators.as_expr(left), operators.as_expr(right))

    def _binary(self, operator: int, a: Expr, b: Expr) -> Any:
        """Python's operator, under the guards that keep it from raising or changing type."""
        if infix.divides(operator):
            if not self._holds(operators.truth(b), "a divisor"):
                raise DivisionByZeroError("division by zero")
        elif operator == infix.SHIFT_LEFT or operator == infix.SHIFT_RIGHT:
            a, b = operators.integer(a), operators.integer(b)
            if not self._holds(at_least(b, 0), "a shift count"):
                raise UndefinedError("negative shift count")
        is_float = a.sort == FLOAT or b.sort == FLOAT or operator == infix.DIVIDE
        if operator == infix.POWER:
            a, b = operators.number(a), operators.number(b)
            is_float = is_float or not self._holds(at_least(b, 0), "an exponent")
        if is_float and not infix.compares(operator) and not infix.works_on_bits(operator):
            is_safe = self._holds(preconditions.converts_to_float(a), "the range of a float")
            is_safe = is_safe and self._holds(
                preconditions.converts_to_float(b), "the range of a float"
            )
            if is_safe and operator == infix.POWER:
                is_safe = self._holds(preconditions.float_power(a, b), "the domain of a power")
                b = operators.to_float(b)
            if not is_safe:
                return infix.INFIX[operator].compute(self._fixed(a), self._fixed(b))
        return SymValue(self._env, operators.binary(operator, a, b))

    def _fixed(self, e: Expr) -> Any:
        return e.constant() if e.op == CONST else SymValue(self._env, e)._specialized()

    def _specialized(self) -> Any:
        return self._env._specialize(self) if self._concrete is None else self._concrete

    def __bool__(self) -> bool:
        known = self._truth
        return self._env._branch(self, otherwise=None) if known is None else known

    def __index__(self) -> int:
        if self.expr.sort == FLOAT:
            operators.integer(self.expr)  # raises
        return int(self._specialized())

    def __int__(self) -> int:
        return int(self.__trunc__() if self.expr.sort == FLOAT else self._specialized())

    def __float__(self) -> float:
        return float(self._specialized())

    def __hash__(self) -> int:
        return hash(self._specialized())

    def __format__(self, spec: str) -> str:
        return format(self._specialized(), spec) if spec else str(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return sys.modules["numpy"].array(self._specialized(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        # As an array, the value would not give way to the other operands' dtype.
        return getattr(ufunc, method)(*[_concrete(value) for value in inputs], **options)

    def __reduce__(self) -> Any:
        return SymValue, (self._env, self.expr)

    def __copy__(self) -> SymValue:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> SymValue:
        # Branches on a copy must reach the same environment, unless that is being copied too.
        env = memo.get(id(self._env))
        return self if env is None else SymValue(env, self.expr)


def _concrete(value: object) -> Any:
    return value._specialized() if isinstance(value, SymValue) else value

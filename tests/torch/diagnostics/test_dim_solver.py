"""The worked example in the solver's module docstring."""

import dimwise as dw
from dimwise.torch.diagnostics.constraints import Constraint
from dimwise.torch.diagnostics.dim_solver import DimSolver, Variable


def test_unified_sizes_share_a_strided_root():
    a, b = dw.parse("a"), dw.parse("b")
    variables = {a: Variable("a", 8, 3, 40), b: Variable("b", 16, 5, 30)}
    solution = DimSolver(variables, [Constraint(b == 2 * a), Constraint(a % 4 == 0)], {})
    ((root, variable),) = solution.roots.items()
    assert variable == Variable("_a", 2, 1, 3) and not solution.remaining
    assert solution.values[a] is 4 * root and solution.values[b] is 8 * root

"""Takes a model through tracing, the passes, code generation and the comparison with eager."""

import copy
from functools import partial

import torch
from torch._higher_order_ops.while_loop import while_loop_op
from torch.export import ExportedProgram

from dimwise import DimwiseError, Expr
from dimwise.expr.logic import all_of, negation
from dimwise.expr.node import AND
from dimwise.program.metadata import PathsRecord
from dimwise.torch.domain.worklist import Guard, get_guard_lines, prune_guards
from dimwise.torch.exporter.codegen.graphs import EmissionConflict
from dimwise.torch.exporter.codegen.program import freeze_shape_env, generate_program
from dimwise.torch.exporter.declared_sizes import build_minimum_guards, find_collapsed_size
from dimwise.torch.exporter.eager_check import MismatchError, check_against_eager
from dimwise.torch.exporter.ir.nodes import Block
from dimwise.torch.exporter.ir.verifier import InvalidProgramError
from dimwise.torch.exporter.paths import CoverageError, Path, attach_paths
from dimwise.torch.exporter.pipeline import run_passes
from dimwise.torch.exporter.tracing.model_errors import get_failing_line
from dimwise.torch.exporter.tracing.results import TracedPath
from dimwise.torch.exporter.tracing.tracer import Tracer
from dimwise.torch.install.scopes import enter_exporter

_MAX_LISTED_PATHS = 64


class MergeError(DimwiseError):
    """The paths cannot be one program."""


class _Assembler:
    """Builds the programs for one exploration, also after `export` has returned."""

    def __init__(self, tracer: Tracer) -> None:
        """Traces the model of `tracer`."""
        self._tracer, self.found = tracer, tracer.explore_sizes()
        self._is_grad_enabled = torch.is_grad_enabled()
        self._transformed: set[Block] = set()
        self.paths = self._list_paths()

    def _list_paths(self) -> list[Path]:
        """Returns the traced paths, split at the joined branches for as long as they stay few."""
        parts = [(path, path.scope, path.guards) for path in self.found.paths]
        for scope, tests, lines in self.found.branches:
            refined = []
            for path, region, guards in parts:
                arms = [[*guards, *(Guard(test, line) for line in lines or [""])] for test in tests]
                subsets = (
                    [region.create_subset(test) for test in tests]
                    if region.can_prove(scope.condition)
                    else []
                )
                nonempty = [
                    (path, subset, arm) for subset, arm in zip(subsets, arms) if not subset.is_empty
                ]
                refined += nonempty if len(nonempty) > 1 else [(path, region, guards)]
            if len(refined) > _MAX_LISTED_PATHS:
                break
            parts = refined
        paths = []
        for path, _, guards in parts:
            condition = all_of([guard.predicate for guard in guards])
            paths.append(
                Path(condition, get_guard_lines(guards), partial(self._generate, path, [condition]))
            )
        return paths

    def _generate(self, path: TracedPath, checks: list[Expr]) -> ExportedProgram:
        """Returns the program for the sizes that satisfy `checks`, as those of `path` do."""
        tracer, template, block = self._tracer, self.found.template, self.found.block or path.block
        assert template is not None and block is not None
        if self.found.plain_symbols is not None:
            freeze_shape_env(self.found.plain_symbols)
            program = copy.copy(template.program)
            program._guards_code = []
        else:
            with enter_exporter(), torch.set_grad_enabled(self._is_grad_enabled):
                if block not in self._transformed:
                    run_passes(block, template.input_names, tracer.spec.ranges)
                    self._transformed.add(block)
                program = generate_program(tracer, template, block, path.out_spec, checks)
        program._guards_code = program._guards_code + build_minimum_guards(tracer.spec)
        return program

    def _list_checks(self) -> list[Expr]:
        """Returns predicates that hold on the paths, and fail at each other declared size."""
        found, checks = self.found, []
        conditions = [path.condition for path in found.refusals]
        for condition in conditions + [part.condition for part in found.uncovered]:
            parts = map(negation, condition.args if condition.op == AND else [condition])
            plain = [p for p in parts if all(path.scope.can_prove(p) for path in found.paths)]
            checks.append(Guard(plain[0] if plain else negation(condition)))
        return [guard.predicate for guard in prune_guards(self._tracer.spec.region, checks)]

    def join_paths(self) -> ExportedProgram:
        """Returns the one program for all paths, after comparing it with eager."""
        found, tracer = self.found, self._tracer
        if found.block is None:
            raise MergeError(found.difference)
        if found.plain_symbols is None and tracer.options["preserve_module_call_signature"]:
            raise MergeError("preserve_module_call_signature needs a model with a single path")
        try:
            program = self._generate(found.paths[0], self._list_checks())
        except (EmissionConflict, InvalidProgramError) as error:
            raise MergeError(f"its paths could not be joined: {error}") from error
        with enter_exporter(), torch.set_grad_enabled(self._is_grad_enabled):
            check_against_eager(tracer, program, found)
        refusals = [
            Path(
                p.condition,
                tuple(filter(None, [get_failing_line(p.error) if p.error else ""]))
                or get_guard_lines(p.guards),
            )
            for p in found.refusals
        ]
        graphs = [
            m.graph for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)
        ]
        record = PathsRecord(
            {size.name: (lower or 0, upper) for size, (lower, upper) in tracer.spec.ranges.items()},
            loops=found.loop_lines,
            data_branches=list(dict.fromkeys(found.data_branches.values())),
            has_while_loop=any(
                node.target is while_loop_op for graph in graphs for node in graph.nodes
            ),
        )
        attach_paths(program, record, self.paths, refusals)
        return program

    def try_join_paths(self) -> ExportedProgram | None:
        """As `join_paths`, but returns None if the paths cannot be one program."""
        try:
            return self.join_paths()
        except MergeError, MismatchError:
            return None


def build_program(tracer: Tracer) -> ExportedProgram:
    """Returns the program for the model of `tracer`, or raises `CoverageError`."""
    assembler = _Assembler(tracer)
    found, paths = assembler.found, assembler.paths
    headline = f"{type(tracer.model).__name__} is not exported for every declared size"
    if found.uncovered:
        error = CoverageError(
            headline, found.reasons, found.uncovered, paths, assembler.try_join_paths
        )
        raise error from found.cause
    if reason := find_collapsed_size(tracer.spec, found):
        raise CoverageError(headline, [reason], [], paths, assembler.try_join_paths)
    try:
        return assembler.join_paths()
    except MergeError as error:
        reason = f"{error}. This error's `.paths` has a program for each path."
        raise CoverageError(headline, [reason], [], paths) from error
    except MismatchError as error:
        raise CoverageError(headline, [str(error)], []) from error

"""Exports the program of each seed, judges each stage of a route, and tallies the verdicts."""

import io
import random
import re
import signal
import traceback
from collections import Counter, defaultdict
from contextlib import closing, contextmanager

import torch
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import dimwise.torch
from support.pipelines.workers import Worker
from support.python_programs.generator import KINDS, iterate_candidates
from support.python_programs.outcomes import describe_difference, is_ill_conditioned, run_inputs
from support.python_programs.routes import EXACT_STAGES, MODULE_ROUTES, ROUTES

CORRECT, FAULT, REFUSED, LOWERING_ERROR = "correct", "fault", "refused", "error after lowering"
TIMEOUT = "timeout"
"""Like a refusal, it counts against the share of programs that export."""
EXPORT_CPU_SECONDS, LOWERING_CPU_SECONDS = 10, 60


class CpuTimeout(BaseException):
    """Not an `Exception`, which the exporter or the model could catch."""


@contextmanager
def limit_cpu_time(seconds):
    """Raises `CpuTimeout` in the block once it has used `seconds` of CPU time."""

    def raise_timeout(signal_number, frame):
        raise CpuTimeout(f"it took more than {seconds} CPU seconds")

    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def draw_runnable_program(seed, kinds, route, directory):
    """Returns a program that eager runs on most inputs, and the index of its example input."""
    for program in iterate_candidates(seed, kinds, writes_buffer=route in MODULE_ROUTES):
        inputs = program.make_inputs()
        outcomes = run_inputs(program.build_model(directory), inputs)
        runnable = [index for index, outcome in enumerate(outcomes) if isinstance(outcome, dict)]
        extents = [{inputs[index].shape[dim] for index in runnable} for dim in (0, 1)]
        if 2 * len(runnable) >= len(inputs) and min(map(len, extents)) > 1:
            return program, random.Random(seed).choice(runnable)
    raise AssertionError("iterate_candidates ended")


def summarize_error(error):
    """Returns the type and first line of `error`, without the details that vary by program."""
    line = next(iter(str(error).strip().splitlines()), "")
    line = line.removeprefix("Model is not exported for every declared size: ")
    return f"{type(error).__name__}: {re.sub(r'\d+', '#', line)[:150]}"


def judge_stage(stage, run, program, directory):
    """Returns the verdict on `run`, the callable of `stage` for `program`, and its reason."""
    inputs, verdict = program.make_inputs(), (CORRECT, "")
    expected_outcomes = run_inputs(program.build_model(directory), inputs)
    for index, (actual, expected) in enumerate(zip(run_inputs(run, inputs), expected_outcomes)):
        difference = describe_difference(actual, expected)
        if difference is None:
            continue
        if isinstance(actual, Exception) and stage not in EXACT_STAGES:
            verdict = LOWERING_ERROR, summarize_error(actual)
        elif not is_ill_conditioned(lambda: program.build_model(directory), inputs, index):
            return FAULT, f"input {index} of shape {tuple(inputs[index].shape)}: {difference[:400]}"
    return verdict


def export_program(program, example_index, directory, route):
    """Yields the verdicts on exporting `program` and on its module, and its file for `route`."""
    dims = [Dim(name, min=lower, max=upper) for name, (lower, upper) in program.ranges.items()]
    example, model = program.make_inputs()[example_index], program.build_model(directory)
    # Without the plug-in, each export spends time on installing it, so few seeds test that.
    (dimwise.torch.install if program.seed % 16 else dimwise.torch.uninstall)()
    try:
        with limit_cpu_time(EXPORT_CPU_SECONDS):
            shapes = (dict(enumerate(dims)),)
            exported = dimwise.torch.export(model, (example,), dynamic_shapes=shapes)
        yield "export", (CORRECT, "")
        yield "module", judge_stage("module", exported.module(), program, directory)
        if ROUTES[route]:
            torch.export.save(exported, archive := io.BytesIO())
            yield "data", archive.getvalue()
    except (dimwise.DimwiseError, GuardOnDataDependentSymNode) as error:
        yield "export", (REFUSED, summarize_error(error).removeprefix("CoverageError: "))
    except CpuTimeout as error:
        yield "export", (TIMEOUT, summarize_error(error))
    except Exception:
        yield "export", (FAULT, traceback.format_exc(limit=-4))


def lower_program(program, data, directory, route):
    """Yields the verdict on each stage of `route` for `data`, which is `program` as saved."""
    for stage, build_callable in ROUTES[route].items():
        try:
            with limit_cpu_time(LOWERING_CPU_SECONDS):
                run = build_callable(data)
        except (Exception, CpuTimeout) as error:
            while error.__cause__ is not None:
                error = error.__cause__
            yield (
                stage,
                (FAULT if stage in EXACT_STAGES else LOWERING_ERROR, summarize_error(error)),
            )
        else:
            yield stage, judge_stage(stage, run, program, directory)


class Campaign:
    def __init__(self, route, directory, kinds=KINDS):
        self.route, self.directory, self.kinds = route, directory, kinds
        self.tally = Counter()
        """The number of programs with each `(stage, verdict)`."""
        self.export_tally = defaultdict(Counter)
        """For each kind of program and whether it has side effects, the verdicts on its export."""
        self.seeds_by_reason = defaultdict(list)

    def find_faults(self, seeds):
        """Yields a description of each fault in the programs of `seeds`, with a reproducer."""
        exporter, lowerer = Worker(has_plugin=False), Worker(has_plugin=False)
        with closing(exporter), closing(lowerer):
            for seed in seeds:
                program, index = draw_runnable_program(seed, self.kinds, self.route, self.directory)
                arguments = self.directory, self.route
                results = exporter.collect_results(export_program, program, index, *arguments)
                stages = ["export"]
                if results.get("export") == (CORRECT, ""):
                    stages += ["module", *ROUTES[self.route]]
                if data := results.get("data"):
                    results |= lowerer.collect_results(lower_program, program, data, *arguments)
                for stage in stages:
                    verdict, reason = results.get(stage, (FAULT, "the process crashed or hung"))
                    self._record_verdict(program, stage, verdict, reason)
                    if CpuTimeout.__name__ in reason:  # It may have left torch in any state.
                        exporter.close()
                        lowerer.close()
                    if verdict == FAULT:
                        shape = tuple(program.make_inputs()[index].shape)
                        yield f"{stage}: {reason}\nexample {shape}, {program.format_reproducer()}"
                        break

    def _record_verdict(self, program, stage, verdict, reason):
        self.tally[stage, verdict] += 1
        if stage == "export":
            self.export_tally[program.has_side_effects, program.kind][verdict] += 1
        if verdict in (REFUSED, TIMEOUT, LOWERING_ERROR):
            self.seeds_by_reason[stage, reason].append(program.seed)

    def format_summary(self):
        """Returns the refusals and errors by reason, the verdicts, and the share that exported."""
        reasons = sorted(self.seeds_by_reason.items(), key=lambda item: -len(item[1]))
        lines = [
            f"{len(seeds):6} {stage}: {reason} (seeds {', '.join(map(str, seeds[:5]))})"
            for (stage, reason), seeds in reasons
        ]
        lines += [f"{count:6} {': '.join(key)}" for key, count in sorted(self.tally.items())]
        for has_side_effects, label in [(False, "without"), (True, "with")]:
            groups = {k: v for (has, k), v in self.export_tally.items() if has == has_side_effects}
            if total := sum(groups.values(), Counter()):
                parts = [f"{k} {v[CORRECT]}/{v.total()}" for k, v in sorted(groups.items())]
                share = total[CORRECT] / total.total()
                lines.append(f"exported {label} side effects: {share:.1%} ({', '.join(parts)})")
        return "\n".join(lines)

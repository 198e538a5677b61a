"""Draws a program from a seed: its source, its declared sizes and the inputs to compare it on."""

import itertools
import random
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import torch

from support.python_programs import templates

KINDS = ["sizes", "loops", "data", "loops and data"]
"""Programs of every kind may branch on sizes."""
MAX_DEPTH = 2
MAX_LOOP_LENGTH = 100
"""The declared maximum in a program that loops: too large for one trace per trip count."""
_SIDE_EFFECT_LINES = [effect.splitlines()[-1] for effect in templates.SIDE_EFFECTS]
_HOLE = re.compile(r"\$(\w+)")


@dataclass(frozen=True)
class Program:
    seed: int
    kind: str
    has_side_effects: bool
    source: str
    ranges: dict
    """The declared minimum and maximum of `n` and `m`."""

    def build_model(self, directory):
        """Writes the source to a file in `directory`, and returns a new instance of its model."""
        path = Path(directory, f"model_{abs(hash(self.source))}.py")
        path.write_text(self.source)
        torch.manual_seed(self.seed)
        return runpy.run_path(str(path))["Model"]().eval()

    def make_inputs(self):
        """Returns an input for each size of a small box, or several if data decides a branch."""
        (n_min, n_max), (m_min, m_max) = self.ranges.values()
        shapes = list(itertools.product(range(n_min, min(n_max, 6) + 1), range(m_min, m_max + 1)))
        if n_max > 6:
            shapes += [(7, 2), (13, m_max), (n_max, 2)]
        means = (0.0, -0.75, 0.75) if "data" in self.kind else (0.0,)
        generator = torch.Generator().manual_seed(self.seed)
        return [
            torch.randn(*shape, 3, generator=generator) + mean for shape in shapes for mean in means
        ]

    def format_reproducer(self):
        """Returns the declared sizes and the statements of `forward`."""
        label = "with" if self.has_side_effects else "without"
        heading = f"seed {self.seed}: {self.kind}, {label} side effects, {self.ranges}"
        return f"{heading}\n{self.source[self.source.index('    def forward') :]}"


class _SourceBuilder:
    """Fills templates. The method `draw_x` returns a template for the hole `$x`."""

    def __init__(self, rng, kind, has_side_effects, writes_buffer):
        self.rng, self.writes_buffer, self.has_side_effects = rng, writes_buffer, has_side_effects
        self.has_loops, self.has_data = "loops" in kind, "data" in kind
        self.has_conversions = kind != "sizes"
        self.depth, self.ids = 0, itertools.count()

    def fill_template(self, template):
        """Returns `template` with its holes filled. Inserted lines keep the indentation."""
        template = template.replace("$id", str(next(self.ids)))
        lines = []
        for line in template.splitlines():
            indentation = line[: len(line) - len(line.lstrip())]
            filled = _HOLE.sub(lambda match: self.fill_hole(match[1]), line)
            lines.append(filled.replace("\n", f"\n{indentation}"))
        return "\n".join(lines)

    def fill_hole(self, name):
        is_nested = name in ("block", "statement")
        self.depth += is_nested
        text = self.fill_template(getattr(self, f"draw_{name}")())
        self.depth -= is_nested
        return text

    def choose_template(self, *weighted_lists):
        """Returns an item of one list in `weighted_lists`, which holds `(weight, list)` pairs."""
        weights, lists = zip(*weighted_lists)
        return self.rng.choice(self.rng.choices(lists, weights)[0])

    def draw_k(self):
        return str(self.rng.randint(1, 4))

    def draw_size(self):
        return self.rng.choice(templates.SIZES)

    def draw_size_test(self):
        return self.rng.choice(templates.SIZE_TESTS)

    def draw_data_test(self):
        return self.rng.choice(templates.DATA_TESTS)

    def draw_comparison(self):
        return self.choose_template((1, ["$size_test"]), (2 * self.has_data, ["$data_test"]))

    def draw_test(self):
        compound = ["$comparison and $comparison", "$comparison or $comparison", "not $comparison"]
        return self.choose_template((2, ["$comparison"]), (1, compound))

    def draw_branch(self):
        return self.rng.choice(templates.BRANCHES)

    def draw_statement(self):
        can_nest = self.depth < MAX_DEPTH
        statements = [t for t in templates.STATEMENTS if can_nest or "$branch" not in t]
        return self.choose_template(
            (12, statements),
            (self.writes_buffer, templates.BUFFER_STATEMENTS),
            (self.has_conversions / 2, templates.CONVERSION_STATEMENTS),
            (self.has_data * can_nest, templates.DATA_STATEMENTS),
            (4 * self.has_side_effects, templates.SIDE_EFFECTS),
            (2 * can_nest, templates.BRANCHES),
            (self.has_loops * can_nest, templates.LOOPS),
        )

    def draw_block(self):
        return "\n".join(self.draw_statement() for _ in range(self.rng.randint(1, 2)))

    def draw_header(self):
        return self.rng.choice(templates.LOOP_HEADERS)

    def draw_step_test(self):
        data_weight = 2 * self.has_data
        return self.choose_template(
            (1, templates.STEP_TESTS), (data_weight, templates.DATA_STEP_TESTS)
        )

    def draw_step(self):
        return self.choose_template(
            (12, templates.STEPS),
            (self.writes_buffer, templates.BUFFER_STEPS),
            (6 * self.has_side_effects, templates.SIDE_EFFECTS),
        )

    def draw_steps(self):
        branch_weight = 3 if self.has_data else 1
        choices = (4, ["$step"]), (branch_weight, templates.STEP_BRANCHES)
        return "\n".join(self.choose_template(*choices) for _ in range(self.rng.randint(1, 2)))

    def draw_statements(self):
        """Returns the body of `forward`, which has at least one construct of the program's kind."""
        items = ["$statement"] * self.rng.randint(1, 2)
        if self.has_loops:
            items.append(self.rng.choice(templates.LOOPS))
        if self.has_data and self.rng.random() < 0.5:
            items.append(self.rng.choice(templates.DATA_STATEMENTS))
        elif self.has_data or not self.has_loops:
            items += ["$branch"] * (1 if self.has_data else self.rng.choice([1, 1, 1, 2]))
        self.rng.shuffle(items)
        if self.has_side_effects:
            items = [templates.SIDE_EFFECT_PROLOGUE, *items, templates.SIDE_EFFECT_EPILOGUE]
        return "\n".join(items)


def iterate_candidates(seed, kinds, *, writes_buffer):
    """Yields programs of one of `kinds` for `seed` without end; eager may reject most inputs."""
    rng = random.Random(seed)
    kind = rng.choice(kinds)
    has_side_effects = rng.random() < 0.2
    while True:
        builder = _SourceBuilder(rng, kind, has_side_effects, writes_buffer)
        ranges = {
            "n": (rng.choice([0, 1, 1, 2]), MAX_LOOP_LENGTH if builder.has_loops else 6),
            "m": (rng.choice([0, 1, 2, 2]), 4),
        }
        source = builder.fill_template(templates.MODULE) + "\n"
        if not has_side_effects or any(line in source for line in _SIDE_EFFECT_LINES):
            yield Program(seed, kind, has_side_effects, source, ranges)

"""What earlier attempts have shown about where a model's branches can be joined."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from dimwise import Expr


class Site(NamedTuple):
    """Statement `index` of the `statement_count` in `block`. An expression is a block of one."""

    block: Hashable
    position: int = 0
    statement_count: int = 1


class LoopSite(NamedTuple):
    """The loop `key`, which is at `line`."""

    key: Hashable
    line: str


@dataclass
class JoinPlan:
    """Each entry only moves a join outward, so the attempts end at whole paths at the latest."""

    stops: dict[Site, int] = field(default_factory=dict)
    """For each statement, the one before which its arms are joined; by default the next."""
    global_lines: set[str] = field(default_factory=set)
    """The lines whose guards split the whole program."""
    loop_attempts: dict[Hashable, int] = field(default_factory=dict)
    """For each loop, the number of conversion strategies that have failed."""
    unrolled_loops: dict[LoopSite, str] = field(default_factory=dict)
    """The reason why each of these loops is not converted."""
    undeferred_loops: set[LoopSite] = field(default_factory=set)
    """The loops whose `break` on data cannot become a flag."""
    untied_equations: set[Expr] = field(default_factory=set)
    """The guards on `Dim.AUTO` sizes that are branches, and do not tie those sizes."""
    has_specialized_size: bool = False
    """Whether the model needs a trace for each value of a size, as it would with no joins."""
    version: int = 0
    """Increases with each change."""

    def get_stop(self, site: Site) -> int:
        """Returns the index before which `site` joins; past its block's end if it does not."""
        return self.stops.get(site, site.position + 1)

    def postpone_join(self, site: Site, stop: int | None = None) -> None:
        """Moves the join of `site` to `stop`, by default to its block's end, or else beyond it."""
        stop = site.statement_count if stop is None else stop
        self.stops[site] = max(stop, self.get_stop(site) + 1)
        self.version += 1

    def unroll_loop(self, site: LoopSite, reason: str) -> None:
        """Leaves the loop at `site` to Python, for `reason`."""
        self.unrolled_loops[site] = reason
        self.version += 1

"""Both readers describe `scan` and `while_loop`, and the memory plan includes their bodies."""

import pytest

torch = pytest.importorskip("torch")

from torch._higher_order_ops import scan, while_loop  # noqa: E402

from dimwise.memory.program import program_buffers  # noqa: E402
from dimwise.program import read_program  # noqa: E402
from dimwise.program.operator_preconditions import find_preconditions  # noqa: E402
from support.function_model import Model  # noqa: E402


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    def run_loops(x):
        def run_step(state, row):
            return state + x.repeat(3, 1).amax(0), state * row

        state, rows = scan(run_step, torch.ones(4), x[2:])
        return rows, *while_loop(lambda y: y.sum() < 9, lambda y: (y.abs() + 1,), (state,))

    dims = {"inputs": ({0: torch.export.Dim("n", min=4, max=10)},)}
    program = torch.export.export(Model(run_loops), (torch.ones(6, 4),), dynamic_shapes=dims)
    torch.export.save(program, path := tmp_path_factory.mktemp("loops") / "model.pt2")
    return program, path


def test_trip_count_of_a_scan_is_its_length(sources):
    for source in sources:
        program = read_program(source)
        first, second = (node for node in program.graph.nodes if node.bodies)
        assert first.is_scan and second.is_while_loop
        assert program.graph.get_trip_count(first) is program.inputs["inputs_0"].sizes[0] - 2
        assert program.graph.get_trip_count(second) is None


def test_precondition_in_a_scan_body_is_required_only_if_the_body_runs(sources):
    program = read_program(sources[0])
    name = program.inputs["inputs_0"].sizes[0].name
    predicates = [p for p, node in find_preconditions(program.graph) if node.aten_name == "amax"]
    assert predicates and all(p.evaluate(**{name: 0}) for p in predicates)


def test_loop_bodies_are_planned_at_their_maximum_size(sources):
    for source in sources:
        sizes = {buffer.id: buffer.size for buffer in program_buffers(source)}
        assert sizes["scan.scan_combine_graph_0.repeat"] == 3 * 10 * 4 * 4
        assert sizes["while_loop.while_loop_body_graph_0.abs_1"] == 4 * 4

from pidnet_deploy.compiler.lower import compile_program
from pidnet_deploy.compiler.passes.liveness import last_uses, share_memory
from tests.compiler.graphs import GraphWriter, random_graph


def test_no_buffer_is_overwritten_before_its_last_reader():
    for seed in range(40):
        program = compile_program(*random_graph(seed, steps=20, int8=seed % 2), 16)
        owners, holds = share_memory(program.steps), {}
        dead = set()
        for step, dying in zip(program.steps, last_uses(program.steps), strict=True):
            computed = [x for x in step.inputs if x is not program.image]
            assert dead.isdisjoint(computed)
            assert all(holds[owners[x]] is x for x in computed)
            assert {x for x in computed if owners[x] is owners[step.output]} <= step.overwritable
            holds[owners[step.output]] = step.output
            dead.update(dying)
        assert dead == {*owners} - {program.steps[-1].output}


def residual_block(gate):
    writer = GraphWriter()
    x = writer.conv(writer.image, 32)
    total = writer.map("Add", writer.conv(writer.conv(x, 32), 32), x)
    if gate:
        writer.map("Mul", total, writer.sum(x))
    steps = compile_program(*writer.finish(), 16).steps
    return [share_memory(steps)[step.output] for step in steps]


def test_a_block_writes_over_its_residual_unless_a_sum_reads_that():
    first, _, last = residual_block(gate=False)
    assert last is first
    assert len({*residual_block(gate=True)}) == 3

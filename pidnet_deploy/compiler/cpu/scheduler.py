"""The loop that each thread runs: take tasks from a step until it is done, then the next step.

Threads meet after every step, far too often for Python or for sleeping locks. Each starts on its
own share of the tasks, whose data is still in its cache, and then helps the others. So a thread
that starts late, or never, holds nobody up.
"""

from llvmlite import ir

from pidnet_deploy.codegen.llvm import INT, INT32, POINTER, FunctionBuilder, Value
from pidnet_deploy.codegen.machine_code import Function
from pidnet_deploy.compiler.cpu.kernel import PARAMETERS as KERNEL_PARAMETERS

# The steps (function, table and task count of each), their number, the zeroed counters, this
# thread's number, the number of threads, and this thread's scratch memory.
PARAMETERS = (POINTER, INT, POINTER, INT, INT, POINTER)
COUNTER_BYTES = 64  # a step has one for each thread's share, and one for finished tasks
_SPINS_BEFORE_YIELDING = 200


def emit_scheduler(code: FunctionBuilder) -> None:
    """Generate that loop."""
    steps, count, counters, thread, threads, scratch = code.parameters
    builder = code.builder

    def add_one(counter: Value) -> Value:
        return Value(code, builder.atomic_rmw("add", counter.raw, INT(1), "acq_rel"))

    def read(counter: Value) -> Value:
        return Value(code, builder.load_atomic(counter.raw, "acquire", 8, typ=INT))

    for step in code.loop(0, count):
        words = steps + step * 24
        signature = ir.FunctionType(ir.VoidType(), KERNEL_PARAMETERS)
        function = words.load(INT).cast("inttoptr", signature.as_pointer())
        table, tasks = (words + 8).load(POINTER), (words + 16).load(INT)
        finished = counters + step * (threads + 1) * COUNTER_BYTES
        for turn in code.loop(0, threads):
            share = (thread + turn) % threads
            taken = finished + (share + 1) * COUNTER_BYTES
            first, stop = tasks * share // threads, tasks * (share + 1) // threads
            for _ in code.while_(lambda _: first + read(taken) < stop):
                task = first + add_one(taken)
                with code.if_(task < stop):
                    builder.call(function.raw, [table.raw, task.raw, scratch.raw])
                    add_one(finished)
        for spin in code.while_(lambda _: read(finished) < tasks):
            code.call("llvm.x86.sse2.pause", ir.VoidType())
            with code.if_(spin > _SPINS_BEFORE_YIELDING):  # there may be more threads than cores
                code.call("sched_yield", INT32)


SCHEDULER = Function("scheduler", PARAMETERS, emit_scheduler)

"""The tasks of a pass."""

import pytest

from ntransformer.planning.cost import offloadable
from ntransformer.planning.schedule import Call, Release, Run, Wait, schedule
from ntransformer.program.mailbox import job_number
from ntransformer.program.ops import Receive, Send
from tests.planning.models import by_hand, llama
from tests.runtime.test_streaming import CAPACITY

PROGRAM = llama(layers=4, width=64, ffn=160, vocabulary=300)


def test_a_resident_pass_is_one_task():
    assert schedule(by_hand(PROGRAM, CAPACITY, "V", on_gpu=True)).tasks == (Run(0, PROGRAM.ops),)


@pytest.mark.parametrize("mix", ["VVRR", "R", "DVRR"])
def test_an_offloaded_group_is_handed_over_whole(mix):
    placement = by_hand(PROGRAM, CAPACITY, mix, on_gpu=True)
    group = offloadable(placement)[1]
    first, last = (PROGRAM.ops[op] for op in group.ops)
    tasks = schedule(placement, [group], range(1, len(PROGRAM.ops))).tasks
    at = group.ops.start
    run, after = tasks[tasks.index(Call(at)) + 1 :][:2]
    send, wait, receive = run.ops
    assert isinstance(send, Send) and send.src == first.src and receive == Receive(last.dst)
    assert (wait.job, wait.posts, run.jobs) == (job_number(last.dst), True, 1)
    assert after == Call(group.ops.stop)


@pytest.mark.parametrize(("on_gpu", "mix"), [(True, "VRD"), (True, "D"), (False, "RRD")])
def test_each_slot_is_held_for_its_op_alone(on_gpu, mix):
    order = schedule(by_hand(PROGRAM, CAPACITY, mix, on_gpu=on_gpu))
    held = [order.tasks[i + 1 : i + 3] for i, task in enumerate(order.tasks) if task == Wait()]
    slots = order.link if on_gpu else order.disk
    assert slots and held == [(Run(s.op, (PROGRAM.ops[s.op],)), Release()) for s in slots]

from support.processes import run_python

FORKS = """
import gc, os

# As the standard library's hooks do, it runs in the child before ours, and may set off a collection.
os.register_at_fork(after_in_child=lambda: [[] for _ in range(10_000)])
from lightning_hetero.lightning.execution import keep_garbage_in_forks

class Group:
    def __del__(self):
        if os.getpid() != parent:
            os._exit(3)

keep_garbage_in_forks()
gc.collect()
parent, group = os.getpid(), Group()
group.cycle = group
del group
if not (child := os.fork()):
    gc.collect()
    os._exit(0 if gc.isenabled() else 4)
print("result:", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), gc.isenabled())
"""


def test_a_forked_worker_never_collects_its_parents_garbage(tmp_path):
    assert "result: 0 True" in run_python("-c", FORKS, cwd=tmp_path)

"""Runs one collective on the bridge and on Gloo, inside a rank, and compares the results."""

from functools import cache

import torch
import torch.distributed as dist

LAYOUTS = {
    "plain": lambda tensor: tensor.clone(),
    "strided": lambda tensor: torch.stack([tensor, tensor], 1)[:, 0],
    "offset": lambda tensor: torch.cat([tensor.new_zeros(1), tensor])[1:],
}


def _all_reduce(make, size, root, op, **options):
    return [tensor := make(0)], dist.all_reduce(tensor, op, **options)


def _reduce(make, size, root, op, **options):
    work = dist.reduce(tensor := make(0), root, op, **options)
    return [tensor] if dist.get_rank() == root else [], work


def _broadcast(make, size, root, op, **options):
    return [tensor := make(0)], dist.broadcast(tensor, root, **options)


def _all_gather(make, size, root, op, **options):
    return (outputs := [make(1) for _ in range(size)]), dist.all_gather(outputs, make(0), **options)


def _gather(make, size, root, op, **options):
    outputs = [make(1) for _ in range(size)] if dist.get_rank() == root else None
    return outputs or [], dist.gather(make(0), outputs, root, **options)


def _scatter(make, size, root, op, **options):
    inputs = [make(1 + index) for index in range(size)] if dist.get_rank() == root else None
    return [output := make(0)], dist.scatter(output, inputs, root, **options)


def _all_to_all(make, size, root, op, **options):
    joined = torch.cat([make(index) for index in range(size)])
    return [output := torch.empty_like(joined)], dist.all_to_all_single(output, joined, **options)


def _reduce_scatter(make, size, root, op, **options):
    inputs = [make(1 + index) for index in range(size)]
    if dist.get_backend(options["group"]) == "gloo":
        # In torch 2.8, Gloo's own sums whatever the operation.
        work = dist.all_reduce(stacked := torch.stack(inputs), op, **options)
        return [stacked[dist.get_rank()]], work
    return [output := make(0)], dist.reduce_scatter(output, inputs, op, **options)


CALLS = {
    function.__name__[1:]: function
    for function in (_all_reduce, _reduce, _broadcast, _all_gather, _gather, _scatter, _all_to_all, _reduce_scatter)
}


@cache
def groups_of(size):
    return [dist.new_group(list(range(size)), backend=backend) for backend in ("bridge", "gloo")]


def compare_backends(call, size, length, dtype, operation, layout, root, background):
    bridge, gloo = groups_of(size)
    if (rank := dist.get_rank()) >= size:
        return

    def run(group, arrange):
        def make(number):
            # Whole numbers this small are exact in every dtype, whatever the order of the operations.
            generator = torch.Generator().manual_seed(10 * number + rank)
            return arrange(torch.randint(3, (length,), generator=generator).to(dtype))

        op = getattr(dist.ReduceOp, operation)
        outputs, work = CALLS[call](make, size, root, op, group=group, async_op=background)
        if work is not None:
            work.wait()
        return outputs

    ours = run(bridge, LAYOUTS[layout])
    expected = run(gloo, LAYOUTS["plain"]) if length else [torch.empty(0, dtype=dtype)] * len(ours)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)

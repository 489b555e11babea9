import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.parallel.buckets import assign_buckets, is_unshared, pack, unpack
from lightning_hetero.parallel.replicas import bit_sums, checksums

KINDS = st.tuples(st.integers(0, 10_000_000), st.sampled_from([torch.float32, torch.float16]))


@given(st.lists(KINDS, max_size=30), st.sampled_from([4, 16]))
def test_each_parameter_is_in_one_bucket_of_its_dtype_and_only_a_lone_one_nears_32_mb(kinds, parts):
    parameters = [torch.empty(count, dtype=dtype, device="meta") for count, dtype in kinds]
    buckets = assign_buckets(parameters, parts)
    assert sorted(id(each) for bucket in buckets for each in bucket) == sorted(map(id, parameters))
    for bucket in buckets:
        assert len({each.dtype for each in bucket}) == 1
        assert len(bucket) == 1 or sum(each.nbytes for each in bucket) < 29 << 20
        assert len(bucket) == 1 or all(each.nbytes < 4 << 20 for each in bucket)


def test_a_gradient_is_unshared_only_if_nothing_else_reads_its_memory():
    layer = torch.nn.Linear(3, 4)
    layer(torch.ones(2, 3)).sum().backward()
    gradient = layer.weight.grad
    view = gradient[0]
    assert not is_unshared(gradient)
    del view
    assert is_unshared(gradient)
    assert not is_unshared(torch.ones(4, 3)[1:].detach())
    assert not is_unshared(torch.ones(4, 3).t().detach())


SHAPES = st.lists(st.sampled_from([(), (0, 3), (5,), (2, 3), (3, 2), (3000,)]), min_size=1, max_size=8)


@given(SHAPES, st.sampled_from([torch.float32, torch.complex64]))
def test_gradients_come_out_of_a_bucket_as_they_went_in_and_it_shares_no_memory_with_them(shapes, dtype):
    parameters = [torch.zeros(shape, dtype=dtype) for shape in shapes]
    gradients = [torch.randn(shape[::-1], dtype=dtype).t().conj() for shape in shapes]
    flat = pack(parameters, gradients, torch.device("cpu"))
    flat.mul_(2)
    assert not flat.is_conj()
    torch.testing.assert_close(unpack(parameters, flat), [2 * each for each in gradients])


@given(SHAPES, st.sampled_from([torch.float64, torch.bfloat16]))
def test_a_tensors_checksum_does_not_depend_on_those_beside_it(shapes, dtype):
    tensors = [torch.randn(shape[::-1], dtype=dtype).t() for shape in shapes]
    assert checksums(tensors) == [tuple(bit_sums(each.contiguous()).tolist()) for each in tensors]

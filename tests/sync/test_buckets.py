import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.sync.buckets import assign_buckets

KINDS = st.tuples(st.integers(0, 10_000_000), st.sampled_from([torch.float32, torch.float16]))


@given(st.lists(KINDS, max_size=30), st.sampled_from([4, 16]))
def test_each_parameter_is_in_one_bucket_of_its_dtype_and_only_a_lone_one_exceeds_25_mb(kinds, parts):
    parameters = [torch.empty(count, dtype=dtype, device="meta") for count, dtype in kinds]
    buckets = assign_buckets(parameters, parts)
    assert sorted(id(each) for bucket in buckets for each in bucket) == sorted(map(id, parameters))
    for bucket in buckets:
        assert len({each.dtype for each in bucket}) == 1
        assert len(bucket) == 1 or sum(each.nbytes for each in bucket) <= 25 << 20

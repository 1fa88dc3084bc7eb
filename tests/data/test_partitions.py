import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import jaxsgd


@given(st.integers(1, 40), st.integers(0, 200))
def test_iid_deals_every_example_once_in_near_equal_shares(clients, spare):
    shares = jaxsgd.iid().split(np.zeros(clients + spare), clients, np.random.default_rng(0))
    assert sorted(np.concatenate(shares)) == list(range(clients + spare))
    assert np.ptp([len(share) for share in shares]) <= 1

import pytest
from released import orders
from released.changes import assert_kept
from released.stored import RELEASES, expected
from torch.utils.data import DataLoader


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_seed_gives_the_same_orders_with_workers(release):
    assert_kept(expected(release, "orders_in_a_loader"), orders.in_a_loader(DataLoader))

"""The API may grow. Nothing that a release had may go or change."""

import pytest
from released import api, orders
from released.changes import assert_kept
from released.stored import RELEASES, expected

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def test_the_first_release_is_found():
    assert "198bd9a" in [release.name for release in RELEASES]


@each_release
@pytest.mark.parametrize("section", api.SECTIONS)
def test_nothing_is_removed_or_changed(release, section):
    # An older snapshot may lack a section.
    assert_kept(expected(release, "api").get(section, {}), api.SECTIONS[section](release))


@each_release
def test_a_seed_gives_the_same_orders(release):
    assert_kept(expected(release, "orders"), orders.without_a_loader())

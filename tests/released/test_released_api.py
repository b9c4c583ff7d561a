"""A program that follows the released docs keeps working."""

import shutil

import pytest
from released import api, orders, pipelines
from released.changes import assert_kept
from released.stored import LATEST, expected

# Changed on purpose. CHANGELOG.md has the upgrade step.
NEW_DEFAULTS = {"profile_options": {"check_gpu": True}}


@pytest.mark.parametrize("section", api.SECTIONS)
def test_nothing_that_the_docs_show_is_removed_or_changed(section):
    released = expected(LATEST, "api")[section]
    if section in NEW_DEFAULTS:
        released = released | NEW_DEFAULTS[section]
    assert_kept(released, api.SECTIONS[section](LATEST))


def test_a_seed_gives_the_same_orders_in_one_process():
    assert_kept(expected(LATEST, "orders"), orders.in_one_process())


def test_the_same_code_builds_pipelines_that_yield_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(LATEST / "files", "files")
    assert_kept(expected(LATEST, "pipelines"), pipelines.behaviours())

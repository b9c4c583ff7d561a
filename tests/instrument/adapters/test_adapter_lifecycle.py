import json
import pickle
import sys
import types

import pytest
import torch  # noqa: F401 (a script below needs it)

from instrument.adapters.patches import Patches, UnknownVersion, require_version


def test_libraries_imported_after_enable_are_seen_and_others_are_not_loaded(python):
    result = python("""
        import json, sys, warnings
        import instrument

        warnings.simplefilter("always", instrument.ProfilingWarning)
        prof = instrument.enable()
        early = [name for name in sys.modules if name.startswith("instrument.adapters.")]
        assert early == ["instrument.adapters.patches"] and "torch" not in sys.modules, early

        import datasets, torch, webdataset
        from torch.utils.data.datapipes.iter import IterableWrapper
        from torchdata import nodes

        list(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(2))))
        list(IterableWrapper(range(3)))
        list(nodes.SamplerWrapper(range(4)))
        list(webdataset.DataPipeline(lambda: range(5)))
        list(datasets.Dataset.from_dict({"n": range(6)}).to_iterable_dataset())
        instrument.disable()
        print(json.dumps({stage.name: stage.items for stage in prof.stages()}))

        for library in (datasets, torch, webdataset, sys.modules["torchdata"]):
            library.__version__ = "99.0.0"
        for _ in range(2):
            with instrument.profile() as prof:
                assert len(list(torch.utils.data.DataLoader(IterableWrapper(range(3))))) == 3
                assert list(nodes.SamplerWrapper(range(1))) == [0]
                assert list(webdataset.DataPipeline(lambda: range(1))) == [0]
                assert list(datasets.Dataset.from_dict({"n": [0]}).to_iterable_dataset())
            assert not prof.stages()
    """)
    names = ["TensorDataset", "IterableWrapper", "SamplerWrapper", "DataPipeline"]
    items = json.loads(result.stdout)
    assert [items[name] for name in [*names, "IterableDataset"]] == [2, 3, 4, 5, 6]
    warned = [line for line in result.stderr.splitlines() if "ProfilingWarning: pipespan" in line]
    assert sorted(line.partition("UnknownVersion: ")[2].split()[0] for line in warned) == [
        "datasets",
        "torch",
        "torchdata",
        "webdataset",
    ]


def test_a_projects_own_datasets_module_is_left_alone(python, tmp_path):
    (tmp_path / "datasets.py").write_text("")
    result = python("import instrument, datasets; instrument.enable(); instrument.disable()")
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("version", "known"),
    [("2.13.0+cpu", True), ("2.14.1", True), ("2.9.0", False), ("2.15.0", False), ("x", False)],
)
def test_versions_are_compared_as_numbers(version, known, monkeypatch):
    monkeypatch.setitem(sys.modules, "peer", types.SimpleNamespace(__version__=version))
    try:
        require_version("peer", (2, 13), (2, 14))
    except UnknownVersion as error:
        assert not known and version in str(error)
    else:
        assert known


def negated(original):
    return lambda self: -original(self)


class Base:
    def value(self):
        return 1


class Derived(Base):
    length = len


def test_a_method_is_replaced_once_in_the_class_that_defines_it():
    patches, original = Patches(), Base.value
    assert patches.replace_method(Derived, "value", negated)
    assert patches.replace_method(Base, "value", negated)
    assert not patches.replace_method(Derived, "length", negated)
    assert Derived().value() == Base.value(Base()) == -1
    assert pickle.loads(pickle.dumps(Derived().value))() == -1
    patches.undo()
    assert not patches.replace_method(Base, "value", negated)
    assert Base.value is original and "value" not in vars(Derived)


def test_a_later_patch_by_someone_else_survives_and_ours_goes_quiet():
    patches, owner = Patches(), types.SimpleNamespace(value=lambda: 1)
    patches.wrap(owner, "value", lambda original: -original())
    ours = owner.value
    owner.value = lambda: 10 * ours()
    assert owner.value() == -10
    patches.undo()
    assert owner.value() == 10

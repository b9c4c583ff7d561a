import json
import pickle
import types

import pytest
import torch  # noqa: F401 (a script below needs it)

from instrument.adapters.patches import MissingHook, Patches, require


def test_libraries_imported_after_enable_are_seen_and_others_are_not_loaded(python):
    result = python("""
        import json, sys, warnings
        import instrument

        warnings.simplefilter("always", instrument.ProfilingWarning)
        prof = instrument.enable()
        from instrument.adapters import ADAPTERS
        early = [name for _, name, _ in ADAPTERS if f"instrument.adapters.{name}" in sys.modules]
        assert not early and "torch" not in sys.modules, early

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
        with instrument.profile() as prof:
            list(torch.utils.data.DataLoader(IterableWrapper(range(3))))
            list(nodes.SamplerWrapper(range(1)))
            list(webdataset.DataPipeline(lambda: range(1)))
            list(datasets.Dataset.from_dict({"n": [0]}).to_iterable_dataset())
        later = {stage.name for stage in prof.stages()}
        assert {"DataLoader", "SamplerWrapper", "DataPipeline", "IterableDataset"} <= later
    """)
    names = ["TensorDataset", "IterableWrapper", "SamplerWrapper", "DataPipeline"]
    items = json.loads(result.stdout)
    assert [items[name] for name in [*names, "IterableDataset"]] == [2, 3, 4, 5, 6]
    assert "ProfilingWarning" not in result.stderr


def test_a_projects_own_datasets_module_is_left_alone(python, tmp_path):
    (tmp_path / "datasets.py").write_text("")
    result = python("import instrument, datasets; instrument.enable(); instrument.disable()")
    assert result.stderr == ""


def test_a_hook_is_an_attribute_or_one_that_methods_use():
    class Iterator:
        def __init__(self):
            self._queue = None

    require(type("Derived", (Iterator,), {}), "_queue", "__init__")
    with pytest.raises(MissingHook, match="Iterator has no _tasks"):
        require(Iterator, "_queue", "_tasks")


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

"""Every pipe can be imported from each of its places, by Python and by a type checker."""

import inspect
import pydoc
import subprocess
import sys
from pathlib import Path

import datapipes


def test_a_star_import_brings_every_pipe_and_spares_the_builtins():
    namespace = {}
    exec("from datapipes import *", namespace)
    assert not {"iter", "map", "TYPE_CHECKING"} & namespace.keys()
    assert {*datapipes.iter.__all__, *datapipes.map.__all__} <= namespace.keys()
    assert namespace["Mapper"] is datapipes.iter.Mapper is not datapipes.map.Mapper


def test_mypy_sees_every_name_and_the_chained_types(tmp_path):
    packages = (datapipes, datapipes.iter, datapipes.map)
    lines = [
        "import datapipes",
        "from datapipes import *",
        *(f"{package.__name__}.{name}" for package in packages for name in package.__all__),
        "numbered: IterDataPipe[tuple[int, str]] = IterableWrapper('a').cycle().enumerate()",
        "train, valid = numbered.random_split({'a': 1, 'b': 1}, seed=0)",
        "letter: str = next(iter(train.override_seed(1)))[1]",
        "wrong: int = next(iter(valid.header()))[1]",
    ]
    (tmp_path / "user.py").write_text("\n".join(lines))
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"],
        cwd=Path(datapipes.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    [error] = [line for line in result.stdout.splitlines() if ": error:" in line]
    assert f"user.py:{len(lines)}: error: Incompatible types" in error


def test_the_catalogue_lists_the_methods_that_the_modules_register(python):
    python("""
        import importlib, pkgutil
        import datapipes
        from datapipes import IterDataPipe, MapDataPipe
        from datapipes.core import catalogue

        assert "windowed" in dir(IterDataPipe) and "Windower" in dir(datapipes.iter)
        assert IterDataPipe.windowed.__doc__ == datapipes.iter.grouping.Windower.__doc__
        assert not hasattr(datapipes, "nothing") and not hasattr(datapipes, "no.thing")
        tables = {IterDataPipe: catalogue.ITERABLE, MapDataPipe: catalogue.MAP_STYLE}
        on_demand = {base: dict(base.functions) for base in tables}
        for module in pkgutil.walk_packages(datapipes.__path__, "datapipes."):
            importlib.import_module(module.name)
        for base, table in tables.items():
            assert base.functions == on_demand[base]
            registered = {(n, c.__module__, c.__name__) for n, c in base.functions.items()}
            assert registered == set(catalogue.methods_of(table))
    """)


def test_help_shows_a_methods_parameters():
    pipe = datapipes.IterableWrapper([1])
    assert "batch(batch_size" in pydoc.plain(pydoc.render_doc(pipe.batch))
    for name in datapipes.IterDataPipe.functions:
        assert list(inspect.signature(getattr(pipe, name)).parameters) != ["args", "kwargs"], name

import pytest

HOLDS_AN_ITERATOR = """
    import contextlib, os, sys
    from datapipes import FileLister

    class Noisy:
        def __del__(self):
            raise TypeError("the program's own")

    noisy = Noisy()
    with open("a.jsonl", "w") as file:
        file.write("1\\n" * 100_000)
    files = FileLister(".", "*.jsonl").open_files("b")
    items = iter({pipe})
    next(items)
    sys.kept = list(sys.modules.values())  # as torch does, so that Python has to empty them
"""


@pytest.mark.parametrize(
    "pipe",
    [
        "files.parse_jsonl().batch(2)",
        "files.parse_csv().parallel_map(len, 'auto').prefetch('auto')",
        "files.readlines().parallel_map(len, 1, 'process', start_method='fork')",
    ],
)
def test_an_iterator_that_is_alive_at_exit_prints_nothing(python, pipe):
    errors = python(HOLDS_AN_ITERATOR.format(pipe=pipe)).stderr
    assert errors.count("Exception ignored") == 1 and "Noisy.__del__" in errors

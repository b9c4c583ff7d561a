"""A truncated file faults as a full copy-on-write disk does, and needs no such disk."""

import signal

import pytest

CUTS_ITS_JOURNAL = """
    import faulthandler, glob, os, sys, time, warnings, instrument
    from datapipes import IterableWrapper

    with warnings.catch_warnings(record=True) as caught, instrument.profile(directory="run"):
        warnings.simplefilter("always")
        if sys.argv[1] == "displaced":
            faulthandler.enable()
        total = 0
        for item in IterableWrapper(range(30_000)).map(abs):
            total += item
            if item == 100:
                (path,) = glob.glob("run/*.totals")
                os.truncate(path, int(sys.argv[2]))
    assert total == sum(range(30_000))
    assert "cannot write the journal" in str(caught[0].message)
"""


@pytest.mark.parametrize(("handler", "size"), [("ours", 0), ("displaced", 8192)])
def test_a_journal_that_cannot_be_written_to_does_not_end_the_program(python, handler, size):
    assert "Fatal" not in python(CUTS_ITS_JOURNAL, handler, size).stderr


@pytest.mark.parametrize("how", ["memory[0] = 1", "os.kill(os.getpid(), signal.SIGBUS)"])
@pytest.mark.parametrize("reports", [False, True])
def test_the_programs_own_bus_error_still_ends_it(python, how, reports):
    source = f"""
        import faulthandler, mmap, os, resource, signal, instrument
        from datapipes import IterableWrapper

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        instrument.enable(directory="run")
        if {reports}:
            faulthandler.enable()
        list(IterableWrapper(range(9)))
        with open("own", "w+b") as file:
            file.truncate(1)
            memory = mmap.mmap(file.fileno(), 1)
            file.truncate(0)
        {how}
    """
    ended = python(source, check=False, timeout=30)
    assert ended.returncode == -signal.SIGBUS and ("Bus error" in ended.stderr) == reports

"""An exception from a signal handler is the program's, whichever code it lands in."""

import _thread
import functools
import gc
import itertools
import signal
import sys
import weakref

import pytest

import instrument
from _native.system.errors import pass_on_interrupt
from datapipes import IterableWrapper


class Timeout(Exception):
    pass


def plain(number, frame):
    raise Timeout


def forgetful(number, frame):
    del number, frame
    raise Timeout


def once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise Timeout


@pytest.fixture(params=[plain, forgetful, once, functools.partial(lambda _, *a: plain(*a), 0)])
def interrupt(request, no_profiling_warning):
    before = signal.signal(signal.SIGUSR1, request.param)
    yield lambda *_: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def in_a_key_function(interrupt):
    list(IterableWrapper([1]).with_key(interrupt))


def in_an_observer(interrupt):
    instrument.add_observer(interrupt)
    list(IterableWrapper([1]))


def in_a_shape(interrupt):
    list(IterableWrapper([type("Array", (), {"shape": property(interrupt)})()], deepcopy=False))


def in_a_tag(interrupt):
    with instrument.tags(value=type("Value", (), {"__str__": interrupt})()):
        pass


@pytest.mark.parametrize("land", [in_a_key_function, in_an_observer, in_a_shape, in_a_tag])
def test_it_reaches_the_program(interrupt, land):
    with instrument.profile(record_shapes=True) as prof:
        with pytest.raises(Timeout):
            land(interrupt)
        instrument.clear_observers()
        assert list(IterableWrapper([1]).named("afterwards")) == [1]
    assert prof.stages()[-1].items == 1


def test_the_same_error_from_a_key_function_itself_is_only_a_warning():
    def key(item):
        raise Timeout

    with instrument.profile(), pytest.warns(instrument.ProfilingWarning, match="Timeout"):
        assert list(IterableWrapper([1]).named("timing out").with_key(key)) == [1]


@pytest.mark.parametrize("name", ["decode", "de\ncode"])
def test_one_that_is_pending_when_a_stage_fails(interrupt, name):
    def fail_in_c(item):
        return item and sum(itertools.chain(pending, [None]))

    # C code that sets the signal off, and raises before Python can run its handler.
    pending = filter(None, map(_thread.interrupt_main, [signal.SIGUSR1]))
    with pytest.raises(Timeout):
        try:
            list(IterableWrapper([0, 1]).map(fail_in_c).named(name))
        except TypeError:
            (lambda: None)()


AUDITED = """
    import signal, sys, time, instrument
    from datapipes import IterableWrapper

    def hook(event, arguments):
        if event == "sys.settrace" and actions:
            actions.pop()()

    def load(item):
        time.sleep(0.002)

    actions = [{}]
    sys.addaudithook(hook)
    instrument.enable()
    try:
        print(len(list(IterableWrapper(range(100)).map(load))), len(actions), sys.gettrace())
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="Python drops an audit hook's errors")
def test_one_that_lands_in_an_audit_hook(python):
    done = python(AUDITED.format("lambda: signal.raise_signal(signal.SIGINT)"))
    assert (done.stdout, done.stderr) == ("interrupted\n", "")


@pytest.mark.parametrize("action", ["instrument.disable", "lambda: 1 / 0"])
def test_an_audit_hook_may_close_the_profile_or_refuse(python, action):
    assert python(AUDITED.format(action)).stdout == "100 0 None\n"


def test_an_error_that_we_catch_keeps_none_of_the_programs_variables_alive():
    def tolerant():
        try:
            raise OSError
        except OSError as error:
            pass_on_interrupt(error)

    def train():
        data = set()
        tolerant()
        with instrument.profile():
            list(IterableWrapper(range(9)))
        return weakref.ref(data)

    gc.disable()
    try:
        assert train()() is None
    finally:
        gc.enable()

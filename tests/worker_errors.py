"""Expecting an error from a DataLoader's worker, without leaving the workers to the collector."""

import contextlib
import traceback

import pytest


@contextlib.contextmanager
def raises_from_workers(kind, match):
    """torch raises a worker's error from a local variable, and so in a cycle with the iterator.

    The collector would close the queues first, and torch then waits five seconds for each worker.
    """
    with pytest.raises(kind, match=match) as caught:
        yield
    traceback.clear_frames(caught.tb)
    del caught  # the traceback has this frame too, and that of the test with its loader

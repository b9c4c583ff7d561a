"""Inside a Ray worker: runs a call as a span of the caller's profiles, and posts the journal."""

from __future__ import annotations

import contextlib
import inspect
import json
import shutil
import tempfile
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, NamedTuple

from ray._private.worker import global_worker

from _native.recording import ambient, recorder
from instrument.adapters.ray.journals import Outbox, is_open
from instrument.api.decorating import decorate
from instrument.base.warning import describe, warn_once
from instrument.writing import registry
from instrument.writing.options import Options
from instrument.writing.session import Session

POST_EVERY_S = 1.0


class TaskCall(NamedTuple):
    """What the caller says of a task. It travels as a plain tuple."""

    name: str
    parent: int
    tags: bytes | None
    profiles: list[tuple[str, dict[str, Any]]]  # each one's inbox and options


class _Section:
    """A thread keeps the session, posts what long calls record, and sees when the driver stops."""

    def __init__(self, address: str, options: dict[str, Any]) -> None:
        # Ray kills its workers without notice, so what they leave goes with Ray's own files.
        home = global_worker.node.get_session_dir_path()
        directory = tempfile.mkdtemp(prefix="pipespan-", dir=home)
        self.session = Session(address, Options(**options), directory, kept=False)
        self.outbox = Outbox(self.session, global_worker.gcs_client)
        self._failing = False
        self._started, self._ended = threading.Event(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="pipespan ray", daemon=True)
        self._keeper.start()
        self._started.wait()

    def post(self) -> None:
        """After a failure only the keeper tries again, so that no call waits for a timeout."""
        if self._failing and threading.current_thread() is not self._keeper:
            return
        try:
            self.outbox.post()
            self._failing = False
        except Exception as error:
            self._failing = True
            if self.session.id in _sections:  # else the call has outlasted the profile
                _warn(error)

    def end_if_unwanted(self) -> None:
        if not self._is_wanted():
            self._ended.set()
            self._keeper.join()

    def _keep(self) -> None:
        try:
            registry.start(self.session)
            self._started.set()
            while not self._ended.wait(POST_EVERY_S) and self._is_wanted():
                self.post()
        finally:
            self._started.set()
            _sections.pop(self.session.id, None)
            registry.stop(self.session)
            with contextlib.suppress(Exception):
                self.outbox.withdraw()
            shutil.rmtree(self.session.directory or "", ignore_errors=True)

    def _is_wanted(self) -> bool:
        try:
            return is_open(global_worker.gcs_client, self.session.id)
        except Exception:  # Ray's head may come back
            return True


_sections: dict[str, _Section] = {}
_lock = threading.Lock()


def _join(address: str, options: dict[str, Any]) -> _Section | None:
    """None if the section has ended while the call was queued."""
    with _lock:
        if address not in _sections and is_open(global_worker.gcs_client, address):
            for earlier in list(_sections.values()):  # its options would apply to this one too
                earlier.end_if_unwanted()
            _sections[address] = _Section(address, options)
        return _sections.get(address)


def _warn(error: Exception) -> None:
    warn_once("ray worker", f"this Ray worker's spans cannot be sent: {describe(error)}")


class _Turn:
    """A stretch of the call's own code. The journal is posted before Ray gets what it made."""

    def __init__(self, call: TaskCall) -> None:
        self.sections = [each for profile in call.profiles if (each := _join(*profile))]
        carried = registry.Carried(frozenset(each.session.id for each in self.sections), ())
        tagged = ambient.Ambient().with_tags(json.loads(call.tags or "null"), call.tags)
        self._inside = tagged.elsewhere(call.parent, carried, False)

    def __enter__(self) -> None:
        self._outside = ambient.get()
        recorder.set_ambient(self._inside)

    def __exit__(self, *error: object) -> None:
        self._inside = ambient.get()
        recorder.set_ambient(self._outside)
        for section in self.sections:
            section.post()


def recorded(fields: tuple[Any, ...], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made to run as this call. It returns the same kind of thing."""
    try:
        call = TaskCall(*fields)
        turn, timed = _Turn(call), decorate(call.name, None, function)
    except Exception as error:
        _warn(error)
        return function

    def run(*args: Any, **kwargs: Any) -> Any:
        with turn:
            return timed(*args, **kwargs)

    async def run_coroutine(*args: Any, **kwargs: Any) -> Any:
        with turn:
            return await timed(*args, **kwargs)

    def run_generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator, sent = timed(*args, **kwargs), None
        try:
            while True:
                with turn:
                    item = generator.send(sent)
                sent = yield item
        except StopIteration as stop:
            return stop.value
        finally:
            with turn:
                generator.close()

    async def run_async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator, sent = timed(*args, **kwargs), None
        try:
            while True:
                with turn:
                    item = await generator.asend(sent)
                sent = yield item
        except StopAsyncIteration:
            return
        finally:
            await generator.aclose()

    if inspect.isasyncgenfunction(function):
        return run_async_generator
    if inspect.iscoroutinefunction(function):
        return run_coroutine
    return run_generator if inspect.isgeneratorfunction(function) else run

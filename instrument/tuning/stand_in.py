"""What a loop gets in place of torch's iterator while it is tuned."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from instrument.tuning.sources import Source, source_for


class StandIn:
    """`take` gets each batch from a source, and may change its setting first."""

    _finished = False  # torchdata asks

    def __init__(
        self, loader: Any, take: Callable[[Source], Any], is_tuned: Callable[[Source], bool]
    ) -> None:
        self.source, self._take, self._is_tuned = source_for(loader), take, is_tuned
        if not is_tuned(self.source):  # otherwise its start is timed with its first batch
            self.source.open(self.source.own)

    def __iter__(self) -> StandIn:
        return self

    def __next__(self) -> Any:
        return self._take(self.source)

    def __len__(self) -> int:
        return len(self.source.loader._index_sampler)

    def __getattr__(self, name: str) -> Any:
        source = vars(self).get("source")
        return getattr(source and source.reader and source.reader.iterator, name)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        source = self.source
        reader = source.reader
        if self._is_tuned(source) or reader is None or reader.setting != source.own:
            source.end()
            source.begin_again()
        else:
            source.begin_again()
            reader.restart()

    def _shutdown_workers(self) -> None:
        self.source.end()

    def state_dict(self) -> dict[str, Any]:
        """torchdata takes this for a loader at its start. A throwaway run is not to be resumed."""
        return {}


def keeps_its_iterator(loader: Any) -> bool:
    """A subclass may read all of its epochs from one. `_iterator` is torch's own, and is reset."""
    return any(name != "_iterator" and type(each) is StandIn for name, each in vars(loader).items())

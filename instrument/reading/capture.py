"""What a profile holds at one moment: totals in memory, and spans to be streamed from anywhere."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from instrument.reading.catalog import Catalog
from instrument.reading.history import History
from instrument.reading.open_waits import less_counted
from instrument.reading.span_ids import SpanIds
from instrument.reading.totals import Process, Totals

if TYPE_CHECKING:
    import pyarrow as pa


class Source(Protocol):
    """A journal, a Parquet file or a pickled profile."""

    @property
    def processes(self) -> list[Process]: ...

    def batches(self, catalog: Catalog) -> Iterator[pa.RecordBatch]:
        """Its spans in `BATCH_SCHEMA`, named as in `catalog`, with their ids as stored."""


class Capture:
    def __init__(self, sources: Iterable[Source], keep_alive: object = None) -> None:
        self.sources = list(sources)
        self._keep_alive = keep_alive  # a temporary directory goes with its owner

    @property
    def processes(self) -> list[Process]:
        return [process for source in self.sources for process in source.processes]

    @functools.cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.processes)

    @functools.cached_property
    def span_ids(self) -> SpanIds:
        return SpanIds(self.processes)

    @property
    def dropped(self) -> int:
        return sum(process.dropped for process in self.processes)

    @property
    def span_count(self) -> int:
        """Finished spans that `batches` will give."""
        traced = [process for process in self.processes if process.mode == "trace"]
        return sum(site.totals.spans for each in traced for site in each.sites) - self.dropped

    def totals_since(self, earlier: Capture) -> Capture:
        """What the totals have gained since an `earlier` capture of this profile, with no spans."""
        before = {(p.id, site.key): site.totals for p in earlier.processes for site in p.sites}
        waits = {process.id: process.waits for process in earlier.processes}
        processes = []
        for process in self.processes:
            gains = (
                dataclasses.replace(
                    site, totals=site.totals.less(before.get((process.id, site.key), Totals()))
                )
                for site in process.sites
            )
            gained = dataclasses.replace(
                process, mode="summary", dropped=0, sites=list(gains), history=History()
            )
            processes.append(less_counted(gained, waits.get(process.id, ()), {}))
        return Capture([_Packed(processes, b"")])

    def batches(self, sources: Iterable[Source] | None = None) -> Iterator[pa.RecordBatch]:
        """The spans of all its sources, or of some."""
        for source in self.sources if sources is None else sources:
            export = next((process.export for process in source.processes), 0)
            for batch in source.batches(self.catalog):
                yield self.span_ids.in_batch(batch, export)

    def table(self) -> pa.Table:
        import pyarrow as pa

        from instrument.reading.columns import BATCH_SCHEMA

        return pa.Table.from_batches(list(self.batches()), BATCH_SCHEMA)

    def __reduce__(self) -> tuple[Any, ...]:
        import pyarrow as pa

        from instrument.reading.columns import BATCH_SCHEMA

        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_stream(sink, BATCH_SCHEMA, options=options) as writer:
            for batch in self.batches():
                writer.write_batch(batch)
        processes = list(map(self.span_ids.as_stored, self.processes))
        return Capture, ([_Packed(processes, sink.getvalue().to_pybytes())],)


class _Packed:
    def __init__(self, processes: list[Process], spans: bytes) -> None:
        self.processes, self._spans = processes, spans

    def batches(self, catalog: Catalog) -> Iterator[pa.RecordBatch]:
        import pyarrow as pa

        stream = pa.ipc.open_stream(self._spans) if self._spans else ()
        return (rename_stages(batch, catalog) for batch in stream)


def rename_stages(batch: pa.RecordBatch, catalog: Catalog) -> pa.RecordBatch:
    """Stored names came from one part alone; among other parts a stage may need a `#2`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from instrument.reading.columns import labels

    stored = batch["name"]
    ids = pa.array([stage.definition.stage_id for stage in catalog.stages], pa.int64())
    others = pc.add(stored.indices, pa.scalar(len(ids), pa.int32()))
    numbers = pc.coalesce(pc.index_in(batch["stage_id"], ids), others)
    names = [stage.name for stage in catalog.stages] + stored.dictionary.to_pylist()
    return batch.set_column(batch.schema.get_field_index("name"), "name", labels(names, numbers))

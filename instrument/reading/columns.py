"""The span table: its schema, and Arrow arrays over the columns that the core decodes."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from _native.journal.blocks import Column, Columns
from _native.recording.observation import OUTCOMES
from instrument.reading.catalog import Catalog
from instrument.reading.totals import Process

KINDS = ("call", "detached", "async")
_LABEL = pa.dictionary(pa.int32(), pa.string())

# As batches carry it, with repeated text as dictionaries.
BATCH_SCHEMA = pa.schema(
    {
        "span_id": pa.int64(),
        "parent_id": pa.int64(),
        "name": _LABEL,
        "stage_id": pa.int64(),
        "scope": _LABEL,
        "start_ns": pa.int64(),
        "duration_ns": pa.int64(),
        "self_ns": pa.int64(),
        "cpu_ns": pa.int64(),
        "outcome": _LABEL,
        "error": pa.string(),
        "item": pa.int64(),
        "key": pa.large_string(),
        "step": pa.int64(),
        "host": _LABEL,
        "rank": pa.int32(),
        "worker": pa.int32(),
        "pid": pa.int64(),
        "tid": pa.int64(),
        "tags": _LABEL,
        "args": pa.string(),
        "input_shapes": pa.list_(pa.list_(pa.int64())),
        "stack": pa.list_(pa.string()),
        "memory_bytes": pa.int64(),
        "thread_name": _LABEL,
        "kind": _LABEL,
        "link_id": pa.int64(),
        "occupancy": pa.int64(),
        "device_ns": pa.int64(),
    }
)
# As users get it.
SCHEMA = pa.schema(
    field.with_type(pa.string()) if field.type in (_LABEL, pa.large_string()) else field
    for field in BATCH_SCHEMA
)

_AS_DECODED = (
    *("span_id", "parent_id", "start_ns", "duration_ns", "self_ns", "cpu_ns", "item", "step"),
    *("memory_bytes", "link_id", "occupancy"),
)
_NOTED = ("error", "args", "input_shapes", "stack", "device_ns")
# Another profile that was open too may have asked for more than this one.
_ONLY_WITH = {
    "input_shapes": "record_shapes",
    "stack": "with_stack",
    "memory_bytes": "profile_memory",
}


def labels(values: Sequence[str], numbers: pa.Array) -> pa.Array:
    """`values[number]` for each row, as a dictionary with no value twice."""
    distinct = {value: index for index, value in enumerate(dict.fromkeys(values))}
    if len(distinct) == len(values):
        indices = numbers.cast(pa.int32(), safe=False)
    else:
        indices = spread([distinct[value] for value in values], pa.int32(), numbers)
    return pa.DictionaryArray.from_arrays(indices, pa.array(distinct, pa.string()), safe=False)


def spread(values: Sequence[Any], kind: pa.DataType, numbers: pa.Array) -> pa.Array:
    """`values[number]` for each row."""
    if numbers.null_count == len(numbers) or all(value is None for value in values):
        return pa.nulls(len(numbers), kind)
    if not numbers.null_count and all(value == values[0] for value in values):
        return pa.repeat(pa.scalar(values[0], kind), len(numbers))
    return pc.take(pa.array(values, kind), numbers, boundscheck=False)


def to_batch(
    decoded: Columns, catalog: Catalog, process: Process, options: dict[str, Any]
) -> pa.RecordBatch:
    def array(column: Column) -> pa.Array:
        if not column.count:
            return pa.nulls(decoded.rows, pa.int64())
        validity = pa.py_buffer(column.validity) if column.count < decoded.rows else None
        return pa.Array.from_buffers(
            pa.int64(), decoded.rows, [validity, pa.py_buffer(column.values)]
        )

    site, thread, note = array(decoded.site), array(decoded.thread), array(decoded.notes)
    sites, threads = catalog.sites.values(), list(decoded.threads)
    notes = [json.loads(text) for text in decoded.note_texts]
    columns = {name: array(getattr(decoded, name)) for name in _AS_DECODED}
    columns.update(
        name=labels([each.name for each in sites], site),
        stage_id=spread([each.definition.stage_id for each in sites], pa.int64(), site),
        scope=labels([each.definition.scope for each in sites], site),
        outcome=labels(OUTCOMES, array(decoded.outcome)),
        kind=labels(KINDS, array(decoded.kind)),
        key=_keys(decoded, array),
        tags=labels([_text(text) for text in decoded.tag_texts], array(decoded.tags)),
        host=labels([process.host] * len(threads), thread),
        rank=spread([process.rank] * len(threads), pa.int32(), thread),
        worker=spread([process.worker] * len(threads), pa.int32(), thread),
        pid=spread([pid for pid, _, _ in threads], pa.int64(), thread),
        tid=spread([tid for _, tid, _ in threads], pa.int64(), thread),
        thread_name=labels([_text(name) for _, _, name in threads], thread),
    )
    for name in _NOTED:
        values = [each.get(name) for each in notes]
        columns[name] = spread(values, BATCH_SCHEMA.field(name).type, note)
    for name, option in _ONLY_WITH.items():
        if not options.get(option):
            columns[name] = pa.nulls(decoded.rows, BATCH_SCHEMA.field(name).type)
    return pa.record_batch([columns[name] for name in BATCH_SCHEMA.names], schema=BATCH_SCHEMA)


def _keys(decoded: Columns, array: Callable[[Column], pa.Array]) -> pa.Array:
    kind = pa.large_string()
    texts = spread([_text(text) for text in decoded.key_texts], kind, array(decoded.key_text))
    if not decoded.key_number.count:
        return texts
    numbers = array(decoded.key_number).cast(kind).fill_null("")
    return pc.binary_join_element_wise(texts, numbers, pa.scalar("", kind))


def _text(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")

"""A process's exact totals, as journals give them and Parquet files keep them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from _native.journal.totals import HISTOGRAM_BUCKETS, bucket_bounds
from instrument.reading.counters import Counters
from instrument.reading.history import History
from instrument.reading.stalls import Standing
from instrument.reading.stored_json import clean, expect, optional, optional_text, typed
from instrument.reading.tallies import Tallies

_TEXTS = (
    "source",
    "part",
    "dataset",
    "start_method",
    "line",
    "role",
    "threads_setting",
    "processes_setting",
    "head",
)
_FLAGS = (
    "flattens",
    "chained",
    "shards",
    "never_blocks",
    "relay",
    "processes",
    "iterable",
    "persistent",
    "is_pipe",
    "intercepted",
    "auto",
    "collective",
    "own",
    "replaceable",
)


@dataclass
class Slow:
    """One of a site's slowest spans."""

    duration_ns: int
    start_ns: int
    item: int | None
    step: int | None
    key: str | None

    @classmethod
    def from_json(cls, value: Any) -> Slow:
        value = expect(value, dict, "a slow span")
        return cls(
            expect(value.get("duration_ns"), int, "duration_ns"),
            expect(value.get("start_ns"), int, "start_ns"),
            optional(value.get("item"), int, "item"),
            optional(value.get("step"), int, "step"),
            optional(value.get("key"), str, "key"),
        )


@dataclass
class Definition:
    """What a site is. Only stages, and the work that they hand out, have more than a label."""

    label: str
    scope: str
    stage_id: int | None = None
    born: int = 0
    source: str | None = None
    inputs: list[str] = field(default_factory=list)
    function: str | None = None  # the mapped function, which `parallel_map` could take
    flattens: bool = False  # that function's results are then flattened
    chained: bool = False  # it has pipespan's chained methods
    is_pipe: bool = False  # it is one of pipespan's, which a DataLoader can take
    intercepted: bool = False  # a method of a plain Dataset, or a transform
    role: str | None = None  # "lookup", "transform", or a loop's own "iterator" or "function"
    shards: bool = False  # it gives each of a DataLoader's workers its own samples
    never_blocks: bool = False  # a library's bookkeeping, with no I/O
    relay: bool = False  # the stored name of `pins`
    work_of: str | None = None
    queue: str | None = None  # "prefetch", "pool" or "loader"
    processes: bool = False
    workers: int = 1
    buffer: int = 0
    auto: bool = False  # it sizes itself, and a catalog has the size at which it ended
    collective: bool = False  # its own time is spent waiting for other ranks
    part: str | None = None  # of the stage `work_of`: see `Stage.register_part`
    # How its library is told a number, which takes the place of `{}`:
    threads_setting: str | None = None  # of threads for the stages before it
    processes_setting: str | None = None  # of processes for the pipeline
    # A DataLoader:
    own: bool = False  # it is pipespan's
    replaceable: bool = False  # it is torch's own class, and no subclass
    head: str | None = None  # the stage up to which the loop's process reads its pipe
    dataset: str | None = None  # its class
    batch_size: int = 0  # 0 where it makes no batches of a fixed size
    iterable: bool = False
    persistent: bool = False
    start_method: str | None = None
    resident: int = 0  # the bytes of its process
    line: str | None = None  # where the program builds it, with that line's first words

    @property
    def pins(self) -> bool:
        """It is a DataLoader's pinning, which one thread does for all of the workers."""
        return self.relay

    @classmethod
    def from_json(cls, value: Any) -> Definition:
        value = expect(value, dict, "a definition")
        texts: dict[str, Any] = {name: optional_text(value.get(name), name) for name in _TEXTS}
        flags: dict[str, Any] = {n: expect(value.get(n, False), bool, n) for n in _FLAGS}
        return cls(
            label=clean(expect(value.get("label"), str, "label")),
            scope=clean(expect(value.get("scope"), str, "scope")),
            stage_id=optional(value.get("stage_id"), int, "stage_id"),
            born=expect(value.get("born", 0), int, "born"),
            inputs=[
                expect(key, str, "an input")
                for key in expect(value.get("inputs", []), list, "inputs")
            ],
            function=optional(value.get("function"), str, "function"),
            work_of=optional(value.get("work_of"), str, "work_of"),
            queue=optional(value.get("queue"), str, "queue"),
            workers=expect(value.get("workers", 1), int, "workers"),
            buffer=expect(value.get("buffer", 0), int, "buffer"),
            batch_size=expect(value.get("batch_size", 0), int, "batch_size"),
            resident=expect(value.get("resident", 0), int, "resident"),
            **texts,
            **flags,
        )


@dataclass
class Totals:
    """The counters of layout.pxd, a histogram of each span's own time, and the slowest spans."""

    sums: Counters = field(default_factory=Counters)
    histogram: Counter[int] = field(default_factory=Counter)
    slowest: list[Slow] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["sums"], dict):  # as in pickles from before the counters had a type
            self.sums = Counters(**state["sums"])

    @classmethod
    def merged(cls, parts: Iterable[Totals]) -> Totals:
        parts = list(parts)
        whole = cls(Counters.summed(part.sums for part in parts))
        for part in parts:
            whole.histogram.update(part.histogram)
            whole.slowest += part.slowest
        whole.slowest = sorted(whole.slowest, key=lambda slow: -slow.duration_ns)[:20]
        return whole

    def less(self, earlier: Totals) -> Totals:
        slowest = [slow for slow in self.slowest if slow not in earlier.slowest]
        return Totals(self.sums.less(earlier.sums), self.histogram - earlier.histogram, slowest)

    @property
    def spans(self) -> int:
        return self.sums.items + self.sums.exhausted + self.sums.errors + self.sums.cancelled

    @property
    def max_ns(self) -> int:
        return max((slow.duration_ns for slow in self.slowest), default=0)

    @property
    def steady_items(self) -> int:
        return max(0, self.sums.items - self.sums.first_items)

    @property
    def steady_ns(self) -> int:
        """A stage's own time after the first batch, with user spans in it and without waits."""
        sums = self.sums
        return max(0, sums.self_ns + sums.inner_ns - sums.first_ns - sums.queue_wait_ns)

    def quantile(self, fraction: float) -> int:
        """Of a span's own time, to within a bucket of the histogram."""
        target, seen = fraction * self.histogram.total(), 0
        for index, count in sorted(self.histogram.items()):
            if seen + count >= target and count > 0:
                low, high = bucket_bounds(index)
                return min(round(low + (high - low) * (target - seen) / count), self.max_ns)
            seen += count
        return 0

    def buckets(self) -> list[tuple[int, int, int]]:
        """`(from ns, up to ns, spans)` for each bucket that is not empty."""
        return [(*bucket_bounds(index), count) for index, count in sorted(self.histogram.items())]


@dataclass
class SiteTotals:
    key: str
    definition: Definition
    caller: str | None  # the stage that was first seen around it
    totals: Totals

    def to_json(self) -> dict[str, Any]:
        return {
            "key": self.key,
            "definition": vars(self.definition),
            "caller": self.caller,
            "sums": {name: value for name, value in self.totals.sums._asdict().items() if value},
            "histogram": sorted(self.totals.histogram.items()),
            "slowest": [vars(slow) for slow in self.totals.slowest],
        }

    @classmethod
    def from_json(cls, value: Any) -> SiteTotals:
        value = expect(value, dict, "a site")
        sums = expect(value.get("sums"), dict, "sums")
        totals = Totals(
            Counters(*(expect(sums.get(name, 0), int, name) for name in Counters._fields))
        )
        for pair in expect(value.get("histogram"), list, "histogram"):
            index, count = (expect(n, int, "a bucket") for n in expect(pair, list, "a bucket"))
            if not 0 <= index < HISTOGRAM_BUCKETS:
                raise ValueError("a bucket is out of range")
            totals.histogram[index] = count
        totals.slowest = [Slow.from_json(s) for s in expect(value.get("slowest"), list, "slowest")]
        return cls(
            expect(value.get("key"), str, "key"),
            Definition.from_json(value.get("definition")),
            optional(value.get("caller"), str, "caller"),
            totals,
        )


class OpenWait(NamedTuple):
    """A loop's call that has not returned yet."""

    id: int  # of its span
    loop: str  # the stage that the loop reads
    site: str  # the same, or that loader's start or stop
    culprit: str | None  # the stage that is running meanwhile
    ns: int
    is_first: bool  # it is part of a pass's start-up
    on_main_thread: bool


@dataclass
class Process:
    """One journal: a process, or the short-lived workers that took turns at it."""

    id: int
    host: str
    rank: int | None
    worker: int | None
    pid: int
    cores: float
    mode: str
    span_cost_ns: int
    stretch_cost_ns: int
    dropped: int
    sites: list[SiteTotals]
    cpus: tuple[int, ...] = ()  # its affinity
    local_ranks: int | None = None  # how many its launcher has put on this host
    history: History = History()  # noqa: RUF009
    tallies: Tallies = Tallies()  # noqa: RUF009
    first_span_id: int | None = None  # where its stored ids begin, if not at `id`
    export: int = 0  # shared by the processes whose ids were stored together
    waits: tuple[OpenWait, ...] = ()  # only while it lives, so they are not stored
    standing: Standing | None = None  # None in files from earlier releases

    def between(self, start_ns: int, end_ns: int) -> Process:
        """What its stages' counters gained in that time. Histograms stay those of the whole run."""
        sites = []
        for site in self.sites:
            if site.definition.stage_id is not None or site.definition.work_of is not None:
                sums = self.history.gain(start_ns, end_ns, site.key, site.totals.sums)
                totals = Totals(sums, site.totals.histogram, site.totals.slowest)
                sites.append(SiteTotals(site.key, site.definition, site.caller, totals))
        return replace(self, sites=sites, history=History(), waits=())

    def without(self, start_ns: int, end_ns: int) -> Process:
        """As if its stages had done nothing in that time."""
        gains = {site.key: site.totals.sums for site in self.between(start_ns, end_ns).sites}
        sites = [
            replace(site, totals=replace(site.totals, sums=site.totals.sums.less(gains[site.key])))
            if site.key in gains
            else site
            for site in self.sites
        ]
        finals = {site.key: site.totals.sums for site in self.sites}
        return replace(self, sites=sites, history=self.history.without(start_ns, end_ns, finals))

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "waits"} | {
            "sites": [site.to_json() for site in self.sites],
            "cpus": list(self.cpus),
            "history": self.history.to_json(),
            "tallies": self.tallies.to_json(),
        }

    @classmethod
    def from_json(cls, value: Any) -> Process:
        value = expect(value, dict, "a process")
        cores = value.get("cores")
        if type(cores) not in (int, float) or not 0 < cores < 1e6:
            raise ValueError("cores should be a positive number")
        rank, worker = (optional(value.get(name), int, name) for name in ("rank", "worker"))
        if not all(number is None or 0 <= number < 1 << 31 for number in (rank, worker)):
            raise ValueError("rank or worker is out of range")
        return cls(
            id=expect(value.get("id"), int, "id"),
            host=clean(expect(value.get("host"), str, "host")),
            rank=rank,
            worker=worker,
            pid=expect(value.get("pid"), int, "pid"),
            cores=cores,
            mode=expect(value.get("mode"), str, "mode"),
            span_cost_ns=expect(value.get("span_cost_ns"), int, "span_cost_ns"),
            stretch_cost_ns=expect(value.get("stretch_cost_ns"), int, "stretch_cost_ns"),
            dropped=expect(value.get("dropped"), int, "dropped"),
            sites=[
                SiteTotals.from_json(site) for site in expect(value.get("sites"), list, "sites")
            ],
            cpus=tuple(
                expect(n, int, "a core") for n in expect(value.get("cpus", []), list, "cpus")
            ),
            local_ranks=optional(value.get("local_ranks"), int, "local_ranks"),
            history=History.from_json(value.get("history", {})),
            tallies=Tallies.from_json(value.get("tallies", {})),
            first_span_id=optional(value.get("first_span_id"), int, "first_span_id"),
            export=expect(value.get("export", 0), int, "export"),
            standing=typed(value.get("standing"), Standing | None),
        )

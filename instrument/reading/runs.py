"""Run directories as a Capture: finds the journals, and gives their stages public ids."""

from __future__ import annotations

import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from _native.journal import blocks
from instrument.base.warning import warn
from instrument.reading import looks
from instrument.reading.capture import Capture
from instrument.reading.catalog import Catalog
from instrument.reading.journal import JournalFile
from instrument.reading.open_waits import OpenCalls, OpenSpan
from instrument.stage import digest
from instrument.writing import files
from instrument.writing.session import SECTION_MARK, Session

if TYPE_CHECKING:
    import pyarrow as pa

BATCH_ROWS = 1 << 18
_DAMAGE = (OSError, ValueError, OverflowError, RecursionError)
# What is not a journal, and yet belongs: files being made, and exports.
_EXPECTED = (files.SPANS, files.OWNER, *files.LOOKS, ".new", ".part", ".parquet", ".html")


def capture_session(session: Session) -> Capture:
    """This process's journals come from memory, where they are whole even if the disk is not."""
    own = {
        files.path_in(session, name, files.TOTALS): writer
        for name, writer in list(session.journals.items())
    }
    journals = [JournalFile.from_writer(writer, path, session.id) for path, writer in own.items()]
    try:
        names = sorted(os.listdir(session.directory)) if session.directory else []
    except OSError as error:
        session.warn_once("gone", f"the run directory cannot be read: {error}")
        names = []
    paths = [
        os.path.join(session.directory or "", name)
        for name in names
        if name.startswith(session.id) and name.endswith(files.TOTALS)
    ]
    journals += _read(path for path in paths if path not in own)
    return capture_journals(journals, keep_alive=session)


def capture_directories(directories: Iterable[str]) -> Capture:
    """Every journal in or under these directories."""
    directories, paths, foreign = list(directories), [], []
    for directory in directories:
        for folder, subfolders, names in os.walk(directory, onerror=_raise):
            subfolders.sort()
            for path in (os.path.join(folder, name) for name in sorted(names)):
                if path.endswith(files.TOTALS) and os.path.isfile(path):
                    paths.append(path)
                elif not path.endswith(_EXPECTED):
                    foreign.append(path)
    if not paths:
        raise ValueError(f"{', '.join(directories)} is not a run directory: it has no journal")
    for path in foreign[:20]:
        warn(f"{path} is skipped: it is not a pipespan journal")
    capture = capture_journals(_read(paths, strict=len(paths) == 1))
    if not capture.sources:
        raise ValueError(f"no journal in {', '.join(directories)} can be read")
    return capture


def _raise(error: OSError) -> None:
    raise error


def _read(paths: Iterable[str], strict: bool = False) -> list[JournalFile]:
    journals = []
    for path in paths:
        try:
            journals.append(JournalFile.from_path(path))
        except _DAMAGE as error:
            if strict:
                raise ValueError(f"{path} cannot be read: {error}") from error
            warn(f"{path} is skipped: {error}")
    return journals


def capture_journals(journals: list[JournalFile], keep_alive: object = None) -> Capture:
    # Nested profiles' directories link to the same journal; the one with spans is preferred.
    by_id = {j.raw["first_id"]: j for j in sorted(journals, key=lambda journal: journal.tracing)}
    journals = list(by_id.values())
    links, public = _find_links(journals), _public_keys(journals)
    sources = []
    for journal in journals:
        try:
            sources.append(JournalSource(journal, public[_profile_of(journal)], links))
        except (*_DAMAGE, TypeError) as error:
            warn(f"{journal.path} is skipped: it is damaged: {error}")
    _find_waits(sources)
    looks.find_standings([(s.journal, s.processes[0]) for s in sources])
    return Capture(sources, keep_alive)


def _find_waits(sources: list[JournalSource]) -> None:
    ranks: dict[tuple[str, int | None], list[JournalSource]] = defaultdict(list)
    for source in sources:
        ranks[source.processes[0].host, source.processes[0].rank].append(source)
    for group in ranks.values():
        if spans := [span for source in group for span in source.open_spans]:
            calls = OpenCalls(spans, Catalog(source.processes[0] for source in group))
            for source in group:
                if source.processes[0].worker is None:
                    source.processes[0].waits = calls.waits(source.open_spans)


def _find_links(journals: list[JournalFile]) -> blocks.Links:
    links = blocks.Links()
    for journal in journals:
        links.add_range(journal.raw["first_id"], journal.raw["last_id"])
    if any(site["sums"]["deliveries"] for journal in journals for site in journal.raw["sites"]):
        for journal in journals:
            for data, _ in journal.blocks():
                try:
                    links.scan(data)
                except ValueError:
                    continue  # reported when the block is decoded
    links.finish()
    return links


def _profile_of(journal: JournalFile) -> str:
    return journal.profile.partition(SECTION_MARK)[0]


def _public_keys(journals: list[JournalFile]) -> dict[str, dict[str, str]]:
    """For each profile, its stages' keys as they agree with other ranks' and other runs'.

    A public key is the stage's shape and its rank, by age, among the stages of that shape.
    """
    births: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for journal in journals:
        for site, definition in zip(journal.raw["sites"], journal.definitions, strict=True):
            if isinstance(born := definition.get("born"), int):
                alike = births[_profile_of(journal), str(definition.get("shape"))]
                alike[site["key"]] = min(born, alike.get(site["key"], born))
    public: dict[str, dict[str, str]] = defaultdict(dict)
    for (profile, shape), alike in births.items():
        for rank, key in enumerate(sorted(alike, key=lambda key: (alike[key], key))):
            # 48 bits, which JavaScript and float64 hold exactly.
            public[profile][key] = f"stage:{int(digest(shape, rank, size=6), 16)}"
    return public


class JournalSource:
    def __init__(self, journal: JournalFile, public: dict[str, str], links: blocks.Links) -> None:
        self.journal, self._public, self._links = journal, public, links
        self._keys = [public.get(site["key"], site["key"]) for site in journal.raw["sites"]]
        self.processes = [journal.process([self._site(i) for i in range(len(self._keys))])]
        self.open_spans = (
            OpenSpan.all_in(journal.raw, self._keys, journal.read_at) if journal.alive else []
        )

    def _site(self, number: int) -> dict[str, Any]:
        site, key = self.journal.raw["sites"][number], self._keys[number]
        definition = dict(self.journal.definitions[number])
        definition["inputs"] = [
            self._public[each] for each in definition.get("inputs", ()) if each in self._public
        ]
        definition["work_of"] = self._public.get(definition.get("work_of", ""))
        if definition.get("scope") == "datapipe":
            definition["stage_id"] = int(key.partition(":")[2])
        if not self.journal.options.get("profile_memory"):
            site["sums"].update(memory_bytes=0, self_memory_bytes=0)
        slowest = []
        for slow in site["slowest"]:
            step = self._links.step_of(slow["step"]) if slow["background"] else slow["step"]
            known = {"step": step, "item": slow["item"]}
            slowest.append(slow | {name: n if n >= 0 else None for name, n in known.items()})
        return {
            "key": key,
            "definition": definition,
            "caller": self._keys[site["caller"]] if 0 <= site["caller"] < len(self._keys) else None,
            "sums": site["sums"],
            "histogram": [list(pair) for pair in site["histogram"].items()],
            "slowest": slowest,
        }

    def batches(self, catalog: Catalog) -> Iterator[pa.RecordBatch]:
        import pyarrow as pa

        from instrument.reading.columns import to_batch

        process, damaged = self.processes[0], 0
        for decoded, lost in self._decode(catalog):
            damaged += lost
            try:
                batch = to_batch(decoded, catalog, process, self.journal.options)
            except (*_DAMAGE, TypeError, AttributeError, pa.ArrowException) as error:
                self.journal.warn_of_damage(error)
                damaged += decoded.rows
                continue
            if batch.num_rows:
                yield batch
        process.dropped = self.journal.dropped + self.journal.lost + damaged

    def _decode(self, catalog: Catalog) -> Iterator[tuple[blocks.Columns, int]]:
        """Columns, and how many spans were lost to damage while they were filled."""
        sites = array("q", [catalog.sites[key].index for key in self._keys])
        left = self.journal.stored_spans
        decoded, lost = blocks.Columns(min(left, BATCH_ROWS), self._links), 0
        for data, count in self.journal.blocks():
            if decoded.rows + count > decoded.capacity:
                yield decoded, lost
                decoded, lost = blocks.Columns(min(left, BATCH_ROWS), self._links), 0
            before, left = decoded.rows, left - count
            try:
                decoded.add(data, sites)
            except ValueError as error:
                self.journal.warn_of_damage(error)
                lost += max(0, count - (decoded.rows - before))
        yield decoded, lost

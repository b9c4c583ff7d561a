"""Changes to the loading code itself, where its first fetches show work that is wasted."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from instrument.analysis.lines import lines_of
from instrument.base.text import size
from instrument.diagnosis import changes, lanes, thresholds
from instrument.diagnosis.advice.loaders import Loader
from instrument.diagnosis.advice.remedies import Trial
from instrument.diagnosis.model import Cost, Flow
from instrument.reading.catalog import SiteSummary
from instrument.reading.evidence import FETCHED, Fetched

_MAKES_LISTS = re.compile(r"\.(tolist|to_list|to_pylist|to_pydict|as_py)\(")
SLOWEST_NUMBER = 10  # to turn into part of a tensor, in the times that it takes to pickle one
FASTEST_BYTE = 0.1  # to read or make, in the times that it takes to put one in shared memory


def trials(loader: Loader, culprit: SiteSummary) -> Iterator[Trial]:
    yield from _views(loader)
    rows = [Fetched(*row[: len(Fetched._fields)]) for row in lanes.kept_by(loader.site, FETCHED)]
    fetched = Fetched(*map(sum, zip(*rows, strict=True)))
    if fetched.samples > 0 and fetched.fetch_ns > 0:
        yield from _lists(loader, fetched)
        yield from list(_images(loader, culprit, fetched)) or _waste(loader, culprit, fetched)


def _views(loader: Loader) -> Iterator[Trial]:
    batch = loader.plain.batch
    if loader.workers and batch.storage_bytes > thresholds.VIEWS * batch.tensor_bytes > 0:
        text = (
            f"A batch's {size(round(batch.tensor_bytes))} are views of "
            f"{size(round(batch.storage_bytes))}, all of which is sent. Try .clone() on each view"
        )
        change = functools.partial(changes.send_instead, loader=loader.plain, batch=batch.cloned())
        times = round(batch.storage_bytes / batch.tensor_bytes)
        yield Trial("clone_views", loader.site, times, change, text)


def _lists(loader: Loader, fetched: Fetched) -> Iterator[Trial]:
    batch, each = loader.plain.batch, fetched.numbers // fetched.samples
    if each < thresholds.MANY_NUMBERS or batch.tensor_bytes + batch.pickled_bytes < batch.objects:
        return
    behind = lanes.upstream(loader.site)
    shares = {site: _share_for_lists(site) for site in sorted(behind, key=lambda e: e.index)}
    maker = max(shares, key=shares.__getitem__, default=None)
    if maker is None or shares[maker] < thresholds.NOTABLE:
        return
    by_key = {site.key: share for site, share in shares.items()}
    collating = {site.key for site in behind if site.definition.label.startswith("Collate(")}

    def change(flow: Flow) -> None:
        costs, left = changes.fetching(flow, loader.plain), flow.prices.pick(0.18, 0.1, 0.06)
        samples = sum(cost.items for cost in costs if cost.site in collating) * _batch_size(fetched)
        converting = SLOWEST_NUMBER * flow.prices.speeds.objects_ns / 1000 * each * samples
        for cost in costs:
            share = 1.0 if cost.kind == "gc" else by_key.get(cost.site or "", 0)
            if cost.site in collating and cost.kind != "gc":
                share = min(1.0, converting / (cost.service or 1))
            changes.keep_share([cost], 1 - share * (1 - left))

    cure = 'dataset.with_format("numpy")' if _is_arrows(maker) else "keeping them as arrays"
    text = f"Each sample's {each:,} numbers become Python lists, and then arrays again. Try {cure}"
    yield Trial("keep_arrays", maker, each, change, text)


def _batch_size(fetched: Fetched) -> float:
    return fetched.samples / max(1, fetched.fetches)


def _is_arrows(site: SiteSummary) -> bool:
    return "/datasets/arrow_dataset.py:" in (site.definition.source or "")


def _share_for_lists(site: SiteSummary) -> float:
    if _is_arrows(site):
        return 1.0
    return sum(line.share for line in lines_of(site) if _MAKES_LISTS.search(line.text))


def _making_samples(flow: Flow, loader: Loader) -> list[Cost]:
    labels = {site.key: site.definition.label for site in lanes.upstream(loader.site)}
    costs = changes.fetching(flow, loader.plain)
    return [cost for cost in costs if not labels.get(cost.site or "", "").startswith("Collate(")]


def _images(loader: Loader, culprit: SiteSummary, fetched: Fetched) -> Iterator[Trial]:
    times = fetched.decoded_pixels / max(1, fetched.kept_pixels)
    if not fetched.kept_pixels or times < thresholds.OVERSIZED:
        return
    decoding = min(1.0, fetched.decoding_ns / fetched.fetch_ns)

    def change(flow: Flow) -> None:
        # Converting and resizing shrink with the pixels too, but how much they take is not known.
        share = decoding + (1 - decoding) * flow.prices.pick(0, 0.3, 0.7)
        left = flow.prices.pick(2.5, 1.5, 1) / times
        changes.keep_share(_making_samples(flow, loader), 1 - share * (1 - left))

    text = (
        f"Images are decoded with {times:.0f} times the pixels that are kept. Try storing them at "
        'the size that is needed, or for JPEG files, image.draft("RGB", size) before decoding'
    )
    yield Trial("smaller_images", culprit, round(times), change, text)


def _waste(loader: Loader, culprit: SiteSummary, fetched: Fetched) -> Iterator[Trial]:
    wasted = max(fetched.read_bytes, fetched.dropped_bytes) // fetched.samples
    kept = fetched.sample_bytes // fetched.samples
    if not kept or wasted < max(thresholds.WASTED * kept, thresholds.WASTED_BYTES):
        return
    costliest = next((line.share for line in lines_of(culprit)), thresholds.UNKNOWN_LINE)

    def change(flow: Flow) -> None:
        costs = [cost for cost in _making_samples(flow, loader) if cost.site == culprit.key]
        least = FASTEST_BYTE * flow.prices.speeds.shared_mb_ns * wasted / (1 << 20)
        least = min(costliest, least * fetched.samples / fetched.fetch_ns)
        share = flow.prices.pick(max(least, costliest / 2), 0.9 * costliest, costliest)
        changes.keep_share(costs, 1 - share * (1 - kept / wasted))

    verb = "read" if fetched.read_bytes >= fetched.dropped_bytes else "decode"
    how = "as from a memory map or from smaller chunks" if verb == "read" else "as by seeking to it"
    text = (
        f"Each sample {verb}s {size(wasted)} and keeps {size(kept)}. "
        f"Try to {verb} only the part that is kept, {how}"
    )
    yield Trial("read_less", culprit, wasted // kept, change, text)

"""The places of a pipeline's passes as plain data, and back."""

from __future__ import annotations

from collections import deque
from typing import Any

from datapipes.epoch.opening import WholePass
from datapipes.epoch.upstream import Upstream
from datapipes.resuming.place import Place, Restart


def take(root: Place, position: int, upstream: Upstream) -> dict[str, Any]:
    """What it takes to go on from `position`. No recursion: chains may be very long."""
    passes: dict[str, dict[str, Any]] = {}
    counts = {counter: root.whole.read(counter) for counter in upstream.counters}
    latest: dict[Any, int] = {}
    now = [counter.read() for counter in upstream.counters]
    needs: dict[Any, dict[int, Any]] = {}  # of each shared pass's branches
    readers: dict[Any, list[int]] = {}
    shared: dict[str, Any] = {}
    pending = deque([(root, position)])
    while pending or needs:
        if not pending:  # each junction once all of its branches have spoken: the last one first
            each = max(needs, key=lambda each: upstream.junctions.index(each.junction))
            entry = each.to_state(needs.pop(each), upstream)
            entry |= {"source": len(passes), "readers": readers[each]}
            shared[str(upstream.junctions.index(each.junction))] = entry
            pending.append((each.source, entry["taken"]))
        place, position = pending.popleft()
        own, inputs = _mark(place, position, counts, latest)
        if place.shared is not None and not own.get("ended"):
            needs.setdefault(place.shared, {})[own["branch"]] = [own["given"], own["taken"]]
            readers.setdefault(place.shared, []).append(len(passes))
        first = len(passes) + len(pending) + 1
        passes[str(len(passes))] = {**own, "inputs": [*range(first, first + len(inputs))]}
        pending += inputs
    carried = [
        [counts[counter], value] if counter.has_changed() else None
        for counter, value in zip(upstream.counters, now, strict=True)
    ]
    return {"passes": passes, "shared": shared, "carried": carried}


def _mark(place: Place, position: int, counts: dict[Any, Any], latest: dict[Any, int]) -> Restart:
    upstream, length = place.upstream, place.length
    if upstream is None:  # it has not begun, or has not been resumed yet
        return dict(place.saved or {}), [(each, 0) for each in place.inputs]
    has_ended = place.finished or place.ended_as  # a resumed pass knows its length sooner
    if has_ended and length is not None and position >= length and not upstream.keeps_state:
        for counter, count in zip(upstream.counters, place.end_counts, strict=True):
            # Behind a junction, the branch that ended last has seen the most.
            if upstream.owners[counter] is None or place.ended_as > latest.get(counter, 0):
                counts[counter], latest[counter] = count, place.ended_as
        return {"ended": True, "length": length}, ()
    for counter, count in zip(upstream.counters, place.counts, strict=True):
        if place.covers or upstream.owners[counter] is None:
            counts[counter] = count
    if length is not None:
        position = min(position, length)
    own, inputs = (
        place.mark(position) if place.mark else ({}, [(p, position) for p in place.inputs])
    )
    own = own | {"facts": dict(place.facts) if position and place.facts else None}
    own = {key: value for key, value in own.items() if value is not None}
    return own if length is None else own | {"length": length}, inputs


def places(snapshot: dict[str, Any], upstream: Upstream) -> tuple[Place, list[Any]]:
    """The last pipe's place, and the passes that branches share."""
    made = {int(number): Place(dict(entry)) for number, entry in snapshot["passes"].items()}
    for place in made.values():
        assert place.saved is not None
        place.inputs = [made[number] for number in place.saved.pop("inputs")]
        place.length, place.finished = place.get("length"), place.get("ended", False)
    shared = []
    for number, entry in snapshot["shared"].items():
        shared.append(upstream.junctions[int(number)].from_state(entry, made[entry["source"]]))
        for reader in entry["readers"]:
            made[reader].shared = shared[-1]
    made[0].is_restored = True
    return made[0], shared


def restore(snapshot: dict[str, Any], upstream: Upstream) -> None:
    """Leaves the counters as they were when the state was taken."""
    for counter, values in zip(upstream.counters, snapshot["carried"], strict=True):
        if values is not None:
            counter.restore(values[1])


def start(
    snapshot: dict[str, Any], upstream: Upstream, shared: list[Any], whole: WholePass
) -> None:
    """Just before the first item."""
    whole.is_resumed = True
    is_alone = not any([each.start(whole) for each in shared])  # noqa: C419 (each must start)
    for counter, values in zip(upstream.counters, snapshot["carried"], strict=True):
        if values is not None and (is_alone or upstream.owners[counter] is None):
            whole.to_restore[counter] = values[0]


def refusals(value: Any) -> list[str]:
    """The reasons why passes in a snapshot cannot resume."""
    found = []
    for entry in value["passes"].values():
        found += [entry["refused"]] if "refused" in entry else []
        found += refusals(entry["inner"]) if "inner" in entry else []
    return found

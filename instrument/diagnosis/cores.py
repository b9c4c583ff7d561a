"""How many cores a loop really has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from instrument.diagnosis import thresholds
from instrument.diagnosis.model import Flow
from instrument.reading.totals import Process


def share_of_host(process: Process, everyone: Iterable[Process]) -> float:
    """Ranks that may use the same core divide it, and a quota is divided like the cores."""
    ranks = {each.rank: each for each in everyone if each.host == process.host}
    if len(ranks) > 1:
        ranks.pop(None, None)  # a launcher
    cpus = process.cpus or (0,)
    users = Counter(cpu for each in ranks.values() for cpu in each.cpus or (0,))
    unseen = max(0, (process.local_ranks or 0) - len(ranks))
    own = sum(1 / (max(1, users[cpu]) + unseen) for cpu in cpus)
    has_quota = process.cores < len(process.cpus)
    share = process.cores * own / (len(users) if has_quota else len(cpus))
    return max(share, min(1.0, process.cores))


def left_by_others(flow: Flow, step_ns: float) -> float | None:
    """The cores that the loop and its workers got, if other programs took the rest."""
    waiting = sum(cost.no_core for cost in (flow.loop, *flow.costs()))
    got, wanted = flow.cpu / step_ns, (flow.cpu + waiting) / step_ns
    # Its own threads get in each other's way in bursts, unless they are few or always at work.
    threads = sum(count for _, count in flow.lane.walk())
    could_have = threads <= flow.cores or wanted >= flow.cores
    short = got < thresholds.BUSY_HOST * min(wanted, flow.cores)
    if not (could_have and short and waiting > thresholds.NOTABLE * step_ns):
        return None
    return got / min(1, wanted)  # work that mostly blocks has not asked for all that is left

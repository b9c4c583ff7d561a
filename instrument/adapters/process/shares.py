"""Whether ranks are meant to read the same samples, as tensor-parallel ones are."""

from __future__ import annotations

import functools
import gc
import re
import sys
from typing import Any

from _native.stages import tallies
from instrument.adapters.stages import attributes
from instrument.base import topology
from instrument.base.topology import Share
from instrument.reading.tallies import SHARE, RankShare
from instrument.stage import Stage

_DIVIDES_THE_MODEL = re.compile(r"tp|cp|sp|pp|(tensor|model|context|sequence|pipeline)\w*")


def has_other_ranks() -> bool:
    rank = topology.rank()
    return rank is not None and rank.total != 1


def note(stage: Stage, declared: Share | None = None) -> None:
    """`declared` is what the loader says of itself."""
    if (rank := topology.rank()) is None:
        return
    share = topology.data_parallel or declared
    has_twins = 0 < share.total < rank.total if share else _has_a_mesh_for_the_model()
    tallies.put(stage, SHARE, RankShare(rank.total, has_twins, share.number if share else -1))


def _has_a_mesh_for_the_model() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if "torch.distributed.tensor.parallel" not in sys.modules or distributed is None:
        return False
    groups = distributed.get_pg_count() if distributed.is_initialized() else 0
    return bool(groups) and _divides_the_model(distributed.device_mesh.DeviceMesh, groups)


@functools.cache
def _divides_the_model(kind: type, groups: int) -> bool:
    """torch keeps no list of its meshes, so the heap is searched, once for each count of groups."""
    meshes: list[Any] = [each for each in gc.get_referrers(kind) if type(each) is kind]
    for mesh in meshes:
        names = attributes(mesh).get("_mesh_dim_names") or attributes(mesh).get("mesh_dim_names")
        for axis, name in enumerate(names or ()):
            if _DIVIDES_THE_MODEL.fullmatch(name.lower()) and mesh.size(axis) > 1:
                return True
    return False

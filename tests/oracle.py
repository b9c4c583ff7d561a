"""torchdata 0.9, the last release with datapipes, as the oracle of the differential tests.

It is installed in a folder of its own, because the name `torchdata` belongs to 0.11. Importing
it adds its chained methods to torch's pipes, and changes none that torch has.
"""

import importlib
import sys
import warnings
from pathlib import Path

FOLDER = Path(sys.prefix) / "peers" / "torchdata-0.9"

# 0.11 has neither package. They stay in `sys.modules`, where pickle and late imports look.
_REMOVED_SINCE = ("torchdata.datapipes", "torchdata.dataloader2")


def _take_out_torchdata():
    names = [name for name in sys.modules if name.partition(".")[0] == "torchdata"]
    return {name: sys.modules.pop(name) for name in names}


def _import_datapipes():
    if not (FOLDER / "torchdata").is_dir():
        raise ImportError(f"torchdata 0.9 is not in {FOLDER}; `make dev` installs it")
    newer = _take_out_torchdata()
    sys.path.insert(0, str(FOLDER))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that datapipes are deprecated
            importlib.import_module("torchdata.dataloader2")
            return importlib.import_module("torchdata.datapipes")
    finally:
        sys.path.remove(str(FOLDER))
        older = _take_out_torchdata()
        sys.modules.update({k: v for k, v in older.items() if k.startswith(_REMOVED_SINCE)})
        sys.modules.update(newer)


_datapipes = _import_datapipes()
torchdata_iter = _datapipes.iter
torchdata_map = _datapipes.map

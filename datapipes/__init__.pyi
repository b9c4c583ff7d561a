from datapipes.bases.classes import DataChunk as DataChunk
from datapipes.bases.classes import MapDataPipe as MapDataPipe
from datapipes.bases.classes import functional_datapipe as functional_datapipe
from datapipes.core.streams import StreamWrapper as StreamWrapper
from datapipes.epoch.jobs import set_data_parallel as set_data_parallel
from datapipes.epoch.value import ShardingError as ShardingError
from datapipes.iter import *  # noqa: F403
from datapipes.loaders.rewiring import find_dps as find_dps
from datapipes.loaders.rewiring import list_dps as list_dps
from datapipes.loaders.rewiring import remove_dp as remove_dp
from datapipes.loaders.rewiring import replace_dp as replace_dp
from datapipes.loaders.rewiring import traverse_dps as traverse_dps
from datapipes.loading.loader import DataLoader as DataLoader
from datapipes.loading.loader import get_worker_info as get_worker_info
from datapipes.map import IterToMapConverter as IterToMapConverter
from datapipes.map import SequenceWrapper as SequenceWrapper
from datapipes.resuming.demand import ResumeError as ResumeError

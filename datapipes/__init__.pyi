from datapipes.base import DataChunk as DataChunk
from datapipes.base import MapDataPipe as MapDataPipe
from datapipes.base import functional_datapipe as functional_datapipe
from datapipes.iter import *  # noqa: F403
from datapipes.map import IterToMapConverter as IterToMapConverter
from datapipes.map import SequenceWrapper as SequenceWrapper
from datapipes.ranks import set_data_parallel as set_data_parallel
from datapipes.resuming.demand import ResumeError as ResumeError
from datapipes.rewiring import find_dps as find_dps
from datapipes.rewiring import list_dps as list_dps
from datapipes.rewiring import remove_dp as remove_dp
from datapipes.rewiring import replace_dp as replace_dp
from datapipes.rewiring import traverse_dps as traverse_dps
from datapipes.streams import StreamWrapper as StreamWrapper

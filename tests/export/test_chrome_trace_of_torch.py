import torch
from chrome_traces import Trace
from view_samples import recorded


def test_each_batch_has_an_arrow_from_its_named_worker():
    loader = torch.utils.data.DataLoader(range(32), batch_size=4, num_workers=2)
    trace = Trace(prof := recorded(loader))
    trace.check_against(prof)
    assert ["DataLoader worker" in source for source, _ in trace.arrows()] == [True] * 8
    roles = {name.partition(" (")[0] for name in trace.process_names.values()}
    assert {"worker 0", "worker 1"} < roles

"""What is seen of real datasets and batches, for advice to rest on."""

import io
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, get_worker_info

import instrument
from instrument.adapters.dataloader.first_batches import burst_in
from instrument.diagnosis import lanes
from instrument.diagnosis.advice.loaders import notes_of
from instrument.reading.evidence import FETCHED, OBSTACLE, SETTING, Fetched, Speeds

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


class Rows:
    def __init__(self, read=lambda rows, index: index, **held):
        self.read = read
        vars(self).update(held)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.read(self, index)


def root_of(dataset, each_step=bool, each_epoch=bool, **options):
    with instrument.profile() as prof:
        loader = DataLoader(dataset, 2, **options)
        for epoch in range(2):
            each_epoch(epoch)
            for step, _ in enumerate(loader):
                each_step(step)
    return prof.diagnose().root


def obstacles(*args, **options):
    return notes_of(root_of(*args, **options), OBSTACLE)


def count(rows, index):
    rows.at += 1
    return rows.at


def opens_late(rows, index):
    rows.file = rows.file or open(__file__)  # noqa: SIM115
    return index


def test_a_plain_dataset_has_no_obstacles():
    held = {"labels": list(range(1000)), "images": np.ones((16, 9, 9))}
    assert obstacles(Rows(**held, unused=np.random.default_rng())) == {}
    rows = Rows(opens_late, file=None)
    assert obstacles(rows) == {}
    rows.file.close()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (Rows(count, at=0), {"position": "Rows.at"}),
        (Rows(lambda r, _: r.left.pop(), left=list(range(99))), {"position": "Rows.left"}),
        (Rows(lambda r, _: next(r.all), all=(n for n in range(99))), {"position": "Rows.all"}),
        (Rows(lambda r, n: r.made.setdefault(n, n), made={}), {"cache": "Rows.made"}),
        (Rows(lambda r, _: r.rng.random(), rng=np.random.default_rng()), {"generator": "Rows.rng"}),
    ],
)
def test_what_a_dataset_changes_as_it_is_read(rows, expected):
    assert obstacles(rows) == expected


def test_a_librarys_own_count_is_no_position():
    def look_up(rows, index):
        rows.calls += 1
        return index

    methods = {"__getitem__": look_up, "__len__": lambda _: 64, "__module__": "json"}
    rows = type("Librarys", (), methods)()
    rows.calls = 0
    assert obstacles(rows) == {}


def test_what_the_program_changes_in_it():
    rows = Rows(crop=types.SimpleNamespace(size=0))

    def resize(number):
        rows.crop.size = number

    assert obstacles(rows, each_epoch=resize) == {"epochs": "Rows.crop.size"}
    assert obstacles(rows, each_step=resize)["steered"] == "Rows.crop.size"
    assert "epochs" in obstacles(rows, each_epoch=resize, num_workers=1)


def test_what_a_worker_could_not_take_over():
    class InWorkers(Rows):
        def __getitem__(self, index):
            return getattr(get_worker_info(), "id", 0)

        def set_epoch(self, epoch): ...

    with open(__file__, "rb") as file:
        assert obstacles(Rows(file=file)) == {"handle": "Rows.file"}
    assert obstacles(InWorkers()) == {"worker_info": "", "epochs": "InWorkers.set_epoch"}
    weight = torch.ones(1, requires_grad=True)
    assert "autograd" in obstacles(Rows(lambda *_: weight * 2))["unsendable"]
    assert "pickled" in obstacles(Rows(lambda *_: lambda: 0), collate_fn=list)["unsendable"]
    assert obstacles(Rows(), num_workers=1, prefetch_factor=2, timeout=99).keys() == {
        "prefetch_factor",
        "timeout",
    }


def test_where_the_number_of_workers_is_set():
    args = types.SimpleNamespace(workers=0)
    with instrument.profile() as prof:
        named = DataLoader(
            Rows(),
            num_workers=args.workers,
        )
        literal = DataLoader(Rows(), 2)
        list(named), list(literal)
    first, second = (notes_of(e, SETTING)[""] for e in prof.capture().catalog.stages if e.parts)
    assert first == "args.workers" and second.startswith("test_evidence_for_advice.py:")


def fetched(rows, **options):
    [row] = lanes.kept_by(root_of(rows, **options), FETCHED)
    return Fetched(*row)


@pytest.mark.parametrize("workers", [0, 1])
def test_images_are_counted_as_they_are_decoded(workers):
    Image.new("RGB", (160, 120)).save(file := io.BytesIO(), "JPEG")
    load = Image.open(file).load.__func__

    def read(*_):
        return np.array(Image.open(io.BytesIO(file.getvalue())).convert("RGB").resize((16, 12)))

    found = fetched(Rows(read), num_workers=workers)
    assert (found.samples, found.decoded_pixels, found.kept_pixels) == (4, 4 * 19200, 4 * 192)
    assert 0 < found.decoding_ns < found.fetch_ns and Image.open(file).load.__func__ is load


def test_what_is_read_or_made_and_then_dropped(tmp_path):
    np.save(tmp_path / "rows.npy", kept := np.ones((100, 1000), np.uint8))
    whole = fetched(Rows(lambda _, index: np.load(tmp_path / "rows.npy")[index].copy()))
    assert whole.sample_bytes == 4000 and whole.read_bytes == pytest.approx(400_000, rel=0.1)
    for made in (kept.copy, torch.from_numpy(kept).clone):
        assert fetched(Rows(lambda _, index: made()[index])).dropped_bytes == 400_000  # noqa: B023
    assert fetched(Rows(lambda _, index: kept[index])).dropped_bytes == 0
    assert fetched(Rows(lambda _, index: kept[index].tolist())).numbers == 4000


def test_a_view_weighs_as_much_as_its_storage_and_the_machine_is_timed():
    root = root_of(Rows(lambda *_: torch.ones(100, 10)[0]), collate_fn=list)
    assert (lanes.batch_of(root).tensor_bytes, lanes.batch_of(root).storage_bytes) == (80, 8000)
    assert lanes.prices_for([root]).speeds != Speeds()


@pytest.mark.parametrize(
    ("gaps", "burst"),
    [
        ([10] * 32, 1),
        (([0] * 3 + [40]) * 8, 4),
        (([1] * 15 + [300]) * 2, 16),
        ([10] * 31 + [9000], 1),  # one evaluation
        ([1, 50, 50, 1, 1, 50, 50, 50] * 4, 1),
    ],
)
def test_bursts(gaps, burst):
    assert burst_in(gaps) == burst


@pytest.mark.parametrize("reuses", [False, True])
def test_a_generator_that_fills_one_buffer(reuses):
    def batches():
        buffer = torch.zeros(4)
        for number in range(8):
            yield buffer.fill_(number) if reuses else buffer + number

    with instrument.profile() as prof:
        for _ in instrument.iterate(batches()):
            pass
    assert ("buffer" in notes_of(prof.diagnose().root, OBSTACLE)) == reuses


def test_the_tensors_that_a_tensor_carries_are_weighed_too():
    class Described(torch.Tensor):
        pass

    def read(rows, index):
        image = torch.ones(4).as_subclass(Described)
        image.meta = {str(n): torch.ones(1) for n in range(40)}
        return image

    assert lanes.batch_of(root_of(Rows(read), collate_fn=list)).tensors == 2 * 41

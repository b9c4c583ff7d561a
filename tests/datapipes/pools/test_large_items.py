import errno
import os
import pickle
import signal
import sys

import numpy
import pyarrow
import pytest
import torch
from command import started
from workloads import eventually, identity, is_running

from datapipes import IterableWrapper
from datapipes.pools import slots, transfer

SIZE = 300_000


def nested(number):
    array = numpy.full(SIZE, number, "uint8")
    return {"a": [array], "b": (torch.tensor(array), array.tobytes()), "c": pyarrow.array(array)}


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_items_stay_valid_while_the_memory_is_reused(start_method):
    source = IterableWrapper(range(40)).map(nested)
    held = list(source.parallel_map(identity, 1, "process", start_method=start_method))
    for number, item in enumerate(held):
        parts = item["a"][0], item["b"][0].numpy(), bytearray(item["b"][1]), item["c"]
        assert all(numpy.array_equal(part, numpy.full(SIZE, number)) for part in parts)
        item["a"][0][:], item["b"][0][:] = 255, 255


def through(value):
    shelf = transfer.Shelf()
    message = shelf.pack(value)
    assert len(message) < 100
    return shelf.unpack(message)


BLOCK = torch.arange(2 * 4 * 200 * 200.0).reshape(2, 4, 200, 200)


@pytest.mark.parametrize(
    "tensor",
    [
        BLOCK,
        BLOCK.permute(2, 0, 3, 1),
        BLOCK.to(memory_format=torch.channels_last),
        BLOCK[1:, :, ::2],
        BLOCK.bfloat16(),
        BLOCK > 5,
        (BLOCK * 1j).conj(),
        BLOCK[:1].expand(3, 4, 200, 200),
        BLOCK.clone().requires_grad_(),
        torch.nn.Parameter(BLOCK),
    ],
)
def test_a_tensor_arrives_as_it_was(tensor):
    got = through(tensor)
    assert type(got) is type(tensor) and got.requires_grad == tensor.requires_grad
    assert got.dtype == tensor.dtype and torch.equal(got, tensor)
    assert got.stride() == tensor.stride() or tensor.storage_offset()


def test_an_array_arrives_as_it_was():
    fixed = BLOCK.numpy().copy()
    fixed.flags.writeable = False
    for array in fixed, BLOCK.numpy().T, BLOCK.numpy()[:, ::2], BLOCK.numpy().astype(">i4"):
        got, same = through([array, array])
        assert got is same and got.dtype == array.dtype and numpy.array_equal(got, array)


def test_a_function_that_comes_back_by_value_keeps_its_file():
    def fail(item):
        raise ValueError(lambda: item)

    (function,) = IterableWrapper([7]).parallel_map(lambda item: lambda: item, 1, "process")
    with pytest.raises(ValueError) as caught:
        list(IterableWrapper([7]).parallel_map(fail, 1, "process"))
    for each in (function, *caught.value.args):
        assert (each(), each.__code__.co_filename) == (7, __file__)


def test_memory_is_reused():
    shelf = transfer.Shelf()
    for number in range(200):
        first, second = shelf.pack(nested(number)), shelf.pack(nested(0))
        assert shelf.unpack(first)["a"][0][-1] == number and not shelf.unpack(second)["a"][0][-1]
    assert sum(map(len, shelf._slots._by_extent.values())) == 2


@pytest.mark.parametrize(
    "part",
    [
        lambda array: array[5:],
        lambda array: memoryview(array),
        lambda array: torch.from_numpy(array)[5:],
        lambda array: pyarrow.array(array),
    ],
)
def test_an_arrays_memory_is_used_again_only_once_every_view_of_it_is_gone(part):
    def received(number):
        return shelf.unpack(shelf.pack(numpy.full(SIZE, number, "uint8")))

    shelf = transfer.Shelf()
    kept = part(received(1))
    first = received(2).ctypes.data
    in_its_place = bytearray(SIZE)  # it would take that memory, had the allocator got it back
    assert received(3).ctypes.data == first and not any(in_its_place)
    assert set(numpy.asarray(kept)) == {1}


@pytest.mark.parametrize(
    "part",
    [
        lambda tensor: tensor[5:],
        lambda tensor: tensor.detach(),
        lambda tensor: tensor.untyped_storage(),
        lambda tensor: memoryview(tensor.numpy()),
        lambda tensor: pyarrow.array(tensor.numpy()).buffers()[1],
    ],
)
def test_a_tensors_memory_is_used_again_only_once_every_view_of_it_is_gone(part):
    def received(number):
        return shelf.unpack(shelf.pack(torch.full([SIZE], number, dtype=torch.uint8)))

    shelf = transfer.Shelf()
    kept = part(received(1))
    first = received(2).data_ptr()
    in_its_place = torch.zeros(SIZE, dtype=torch.uint8)
    assert received(3).data_ptr() == first and not in_its_place.any()
    assert int(kept[7]) == 1


@pytest.mark.parametrize("size", [0, 10, SIZE])
def test_a_tensor_can_be_changed_in_place_whatever_the_last_one_went_through(size):
    shelf = transfer.Shelf()
    for use in torch.Tensor.numpy, torch.Tensor.share_memory_, len:
        use(shelf.unpack(shelf.pack(torch.ones(size))))
        got = shelf.unpack(shelf.pack(torch.ones(size)))
        assert not got.is_shared() and got.detach_().resize_(2 * size + 1)[:size].all()


def test_a_tensor_that_pickles_in_its_own_way_does():
    shelf, lazy = transfer.Shelf(), torch.nn.UninitializedParameter()
    assert type(shelf.unpack(shelf.pack(lazy))) is type(lazy)


class Image(torch.Tensor):
    pass


def labelled(tensor):
    tensor.label = "cat"
    return tensor


TABLE = torch.arange(1e6).reshape(1000, 1000)


@pytest.mark.parametrize(
    "view",
    [
        TABLE[7],
        TABLE[:, 7],
        TABLE[7, 7],
        TABLE[7:7],
        TABLE[:, 7].expand(500, 1000),
        TABLE[7].unfold(0, 500, 1),
        TABLE[7].requires_grad_(),
        TABLE[7].as_subclass(Image),
        TABLE[7].as_subclass(Image).expand(2000, 1000),
        labelled(TABLE[7]),
        torch.nn.Parameter(TABLE[7]),
    ],
)
@pytest.mark.parametrize("beside", [None, lambda: "pickled by value"])
def test_a_view_leaves_the_rest_of_its_tensor_behind(view, beside):
    shelf, address = transfer.Shelf(), view.data_ptr()
    got, same, _ = shelf.unpack(shelf.pack([view, view, beside]))
    assert got is same and got.untyped_storage().nbytes() <= 4000 and torch.equal(got, view)
    assert (type(got), vars(got), got.requires_grad) == (type(view), vars(view), view.requires_grad)
    assert view.data_ptr() == address


def test_a_slice_leaves_the_rest_of_its_array_behind():
    numbers = numpy.arange(SIZE)
    table = pyarrow.table({"n": numbers, "text": numbers.astype(str)})
    for part in table.slice(5, 3), table.to_batches()[0].slice(5, 3), table["text"][5:8]:
        message = transfer.Shelf().pack(part)
        assert len(message) < 2000 and pickle.loads(message).equals(part)
    assert pickle.loads(transfer.Shelf().pack(numbers[5:8])).tolist() == [5, 6, 7]


def test_with_no_room_it_takes_the_slow_way(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(slots, "_reserve", full)
    items = IterableWrapper(range(5)).parallel_map(nested, 2, "process", start_method="fork")
    assert [item["a"][0][-1] for item in items] == list(range(5))


def test_a_limit_on_the_size_of_files_is_no_crash(python):
    python("""
        import resource
        from datapipes import IterableWrapper
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        sizes = IterableWrapper([3 << 20] * 4)
        items = sizes.parallel_map(bytes, 2, "process", start_method="fork")
        assert list(map(len, items)) == [3 << 20] * 4
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nothing_is_left_after_a_kill():
    script = """if True:
        import os
        from datapipes import IterableWrapper
        source = IterableWrapper(range(99))
        items = iter(source.parallel_map(lambda _: (os.getpid(), bytes(1 << 20)), 1, "process"))
        print(next(items)[0], flush=True)
        input()
    """
    with started(sys.executable, "-c", script) as process:
        worker = int(process.stdout.readline())
        with open(f"/proc/{worker}/maps") as file:
            shared = [line for line in file if " rw-s " in line]
        assert shared and all(line.endswith("(deleted)\n") for line in shared)
        os.kill(process.pid, signal.SIGKILL)
        eventually(lambda: not is_running(worker))

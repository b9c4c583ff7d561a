import hashlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from file_server import serving

from datapipes import IterableWrapper, IterDataPipe


class Maker:
    """Stands for the costly stages, and remembers what it was asked for."""

    def __init__(self, folder):
        self.folder, self.calls = folder, []

    def path(self, name):
        return f"{self.folder}/{name}"

    def one(self, name):
        self.calls.append(name)
        return name, name.encode()

    def many(self, name):
        self.calls.append(name)
        return [(f"{name}/{member}", f"{name}/{member}".encode()) for member in "xy"]

    def missing(self, names, **options):
        return IterableWrapper(names).on_disk_cache(self.path, **options)

    def files(self, names, **options):
        return self.missing(names, **options).map(self.one).end_caching(same_filepath_fn=True)

    def folders(self, names, **options):
        return self.missing(names, **options).flatmap(self.many).end_caching(filepath_fn=self.path)


@pytest.fixture
def maker(tmp_path):
    return Maker(tmp_path / "cache")


def texts(paths):
    return [Path(path).read_text() for path in paths]


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_items_are_made_once_and_keep_their_order(maker):
    list(maker.files("bd"))
    pipe = maker.files("abcda")
    assert list(pipe.holder) == ["a", "c", "a"]
    assert texts(pipe) == texts(pipe) == list("abcda")
    assert maker.calls == list("bdac")
    assert sorted(os.listdir(maker.folder)) == list("abcd")


def test_thousands_of_cached_items_need_no_buffer(maker):
    assert len(list(maker.files(["a"] * 3000))) == 3000


def test_one_item_may_make_many_files(maker):
    pipe = maker.folders("ab")
    assert texts(pipe) == texts(pipe) == ["a/x", "a/y", "b/x", "b/y"]
    assert maker.calls == ["a", "b"]


def test_an_item_is_made_again_if_one_of_its_files_is_gone(maker):
    os.unlink(list(maker.folders("ab"))[3])
    assert texts(maker.folders("ab")) == ["a/x", "a/y", "b/x", "b/y"]
    assert maker.calls == ["a", "b", "b"]


def test_a_folder_alone_is_no_proof(maker):
    (maker.folder / "a").mkdir(parents=True)
    assert texts(maker.folders(["a/"])) == ["a//x", "a//y"]


def test_a_damaged_list_is_made_again(maker):
    list(maker.folders("a"))
    (maker.folder / ".a.files").write_text('[[true, "a/x"')
    assert texts(maker.folders("a")) == ["a/x", "a/y"]


def test_a_cache_can_be_moved(maker, tmp_path):
    list(maker.folders("a"))
    moved = Maker(shutil.move(maker.folder, tmp_path / "moved"))
    assert list(moved.folders("a")) == [moved.path("a/x"), moved.path("a/y")]
    assert moved.calls == []


def test_reading_a_full_cache_writes_nothing(maker):
    list(maker.folders("a").concat(maker.files("b")))
    os.utime(maker.folder, (0, 0))
    assert len(list(maker.folders("a").concat(maker.files("b")))) == 3
    assert maker.folder.stat().st_mtime == 0


@pytest.mark.parametrize("spelling", ["a", "./a"])
def test_a_file_at_the_items_own_path_appears_last(maker, spelling):
    def members(name):
        yield spelling, b"own"
        yield "b", b"other"
        assert not (maker.folder / "a").exists()

    pipe = maker.missing("a").flatmap(members).end_caching(filepath_fn=maker.path)
    assert texts(pipe) == texts(pipe) == ["own", "other"]


def test_an_item_that_makes_nothing_is_tried_again(maker):
    pipe = maker.missing("ab").map(maker.one).filter(lambda item: item[0] == "b")
    pipe = pipe.end_caching(same_filepath_fn=True)
    assert texts(pipe) == texts(pipe) == ["b"]
    assert maker.calls == list("aba")


def test_stages_that_read_ahead_do_not_mix_items_up(maker):
    made = maker.missing("abc").flatmap(maker.many).prefetch(5).shuffle(seed=1)
    list(made.parallel_map(tuple, workers=2).end_caching(filepath_fn=maker.path))
    assert sorted(texts(maker.folders("b"))) == ["b/x", "b/y"]
    assert maker.calls == list("abc")


def test_a_stage_that_replays_items_is_caught(maker):
    pipe = maker.missing("ab").map(maker.one).in_memory_cache().end_caching(same_filepath_fn=True)
    with pytest.raises(RuntimeError, match=r"not made from the item for .*/b"):
        list(pipe)
    assert os.listdir(maker.folder) == ["a"]


def test_two_contents_for_one_path_are_refused_in_every_pass(maker):
    made = maker.missing("abc").map(maker.one)
    pipe = made.end_caching(filepath_fn=lambda name: maker.path("x" if name == "b" else "same"))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"same for .*/c, but it is there.*filepath_fn"):
            list(pipe)
    assert texts([maker.path("same")]) == ["a"]


def test_nor_may_items_of_different_readers_have_one_path(maker):
    together = threading.Barrier(2)

    def made(name):
        together.wait(100)
        return "same", name.encode() * 100_000

    def read(name):
        try:
            return texts(maker.missing(name).map(made).end_caching(filepath_fn=maker.path))[0][0]
        except ValueError as error:
            return "refused" if "other content" in str(error) else error

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read, "ab")) in (["a", "refused"], ["refused", "b"])


def test_an_item_replaces_what_it_has_written_itself(maker):
    def run(text, fails=False):
        def members(name):
            yield "x", text
            if fails:
                raise OSError("cut off")
            yield "y", text

        return texts(maker.missing("a").flatmap(members).end_caching("wt", maker.path))

    with pytest.raises(OSError, match="cut off"):
        run("first", fails=True)
    assert run("second") == ["second", "second"]
    os.unlink(maker.path("y"))
    assert run("third") == ["third", "third"]
    assert sorted(os.listdir(maker.folder)) == [".a.files", "x", "y"]


@pytest.mark.parametrize("method", ["enumerate", "add_index", "header"])
def test_a_stage_that_could_only_count_to_one_is_refused(maker, method):
    with pytest.raises(ValueError, match="cannot stand between"):
        getattr(maker.missing("ab").map(maker.one), method)().end_caching()


def test_an_items_own_files_may_be_counted(maker):
    firsts = maker.missing("ab").flatmap(maker.many).header(1)
    assert texts(firsts.end_caching(filepath_fn=maker.path)) == ["a/x", "b/x"]


def test_one_item_may_not_write_a_path_twice(maker):
    pipe = maker.missing("a").flatmap(maker.many).end_caching(filepath_fn=lambda _: maker.path("x"))
    with pytest.raises(ValueError, match=r"x twice for .*/a"):
        list(pipe)


def test_items_may_share_a_file_that_they_agree_on(maker):
    pipe = maker.missing("ab").map(lambda _: ("LICENSE", b"free")).end_caching("wb", maker.path)
    assert texts(pipe) == ["free", "free"]


def test_a_cached_file_with_the_wrong_hash_is_replaced(maker):
    pipe = maker.files("a", hash_dict={maker.folder / "a": sha256(b"a")})
    Path(*pipe).write_text("rot")
    assert texts(pipe) == texts(pipe) == ["a"]
    assert maker.calls == ["a", "a"]


def test_each_of_many_files_is_hashed(maker):
    hashes = {maker.path(name): sha256(name.encode()) for name in ("a/x", "a/y")}
    pipe = maker.folders("a", hash_dict=hashes)
    Path(list(pipe)[1]).write_text("rot")
    assert texts(pipe) == ["a/x", "a/y"]


@pytest.mark.parametrize(("name", "message"), [("a", "does not match"), ("b", "Unspecified")])
def test_new_data_with_the_wrong_hash_is_not_kept(maker, name, message):
    with pytest.raises(RuntimeError, match=message):
        list(maker.files(name, hash_dict={maker.path("a"): sha256(b"else")}))
    assert os.listdir(maker.folder) == []


def test_an_empty_hash_dict_vouches_for_nothing(maker):
    list(maker.files("a"))
    with pytest.raises(RuntimeError, match="Unspecified"):
        list(maker.files("a", hash_dict={}))


def test_extra_check_fn_decides_too(maker):
    pipe = maker.files("ab", extra_check_fn=os.path.getsize)
    Path(next(iter(pipe))).write_text("")
    assert texts(pipe) == ["a", "b"]
    assert maker.calls == list("aab")


def test_a_download_that_is_cut_off_is_not_cached(tmp_path):
    def download(how):
        missing = IterableWrapper([server.url(f"{how}/a")]).on_disk_cache(lambda _: tmp_path / "a")
        return list(missing.read_from_http().end_caching(same_filepath_fn=True))

    with serving() as server:
        server.files["a"] = b"whole"
        with pytest.raises(OSError, match="to its end"):
            download("cut")
        assert os.listdir(tmp_path) == []
        assert download("files") == download("cut") == [tmp_path / "a"]


def test_no_lock_is_held_between_items(maker):
    paused = iter(maker.folders("ab"))
    next(paused)
    pipe = maker.missing("ab").flatmap(maker.many).end_caching(filepath_fn=maker.path, timeout=0)
    assert list(pipe)[1:] == list(paused)


def test_waiting_for_another_writer_ends_at_the_timeout(maker):
    started, finish = threading.Event(), threading.Event()

    def slow(name):
        started.set()
        finish.wait()
        return maker.one(name)

    def run(timeout):
        return texts(
            maker.missing("a").map(slow).end_caching(same_filepath_fn=True, timeout=timeout)
        )

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(run, 0)
        started.wait()
        patient = pool.submit(run, 150)
        try:
            with pytest.raises(TimeoutError, match=r"still writing .*/a after 0\.05 s"):
                run(0.05)
        finally:
            finish.set()
    assert writer.result() == patient.result() == maker.calls == ["a"]


class Threaded(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        with ThreadPoolExecutor() as pool:
            yield from pool.submit(list, self.source).result()


def test_a_thread_that_cannot_know_the_item_is_caught(maker):
    with pytest.raises(RuntimeError, match="thread of its own"):
        list(Threaded(maker.missing("ab")).map(maker.one).end_caching(same_filepath_fn=True))


def test_misuse_is_explained(maker):
    with pytest.raises(RuntimeError, match="needs an end_caching"):
        list(maker.missing("a"))
    with pytest.raises(RuntimeError, match="needs an on_disk_cache"):
        IterableWrapper("a").end_caching()
    with pytest.raises(RuntimeError, match="only once"):
        maker.files("a").end_caching()
    with pytest.raises(ValueError, match="mutually exclusive"):
        maker.missing("a").end_caching(filepath_fn=str, same_filepath_fn=True)
    with pytest.raises(ValueError, match="ShardingFilter cannot stand between"):
        maker.missing("a").sharding_filter().end_caching()
    with pytest.raises(ValueError, match="Zipper cannot stand between"):
        maker.missing("a").zip(IterableWrapper([b"a"])).end_caching()
    with pytest.raises(ValueError, match="timeout"):
        maker.missing("a").end_caching(timeout=-1)
    with pytest.raises(TypeError, match="filepath_fn must return one path, not list"):
        list(IterableWrapper("a").on_disk_cache(str.split).end_caching())


def test_branches_of_the_item_may_be_joined(maker):
    names, data = maker.missing("ab").fork(2)
    assert texts(names.zip(data).end_caching("wt", same_filepath_fn=True)) == ["a", "b"]


def test_processes_share_the_work_and_all_see_every_file(tmp_path, python):
    script = """
        import multiprocessing, os, time
        from datapipes import IterableWrapper

        def unpack(name):
            with open("made", "a") as log:
                print(name, file=log)
            for member in "xy":
                time.sleep(0.005)
                yield f"{name}/{member}", b"whole"

        def read(barrier):
            pipe = IterableWrapper([f"cache/{n}" for n in range(10)]).on_disk_cache()
            barrier.wait()
            found = [open(path).read() for path in pipe.flatmap(unpack).end_caching()]
            assert found == ["whole"] * 20

        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(4)
        workers = [context.Process(target=read, args=(barrier,)) for _ in range(4)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
        assert [worker.exitcode for worker in workers] == [0] * 4
    """
    python(script)
    assert (tmp_path / "made").read_text().split() == [f"cache/{n}" for n in range(10)]


KILLED_AT_EVERY_CALL = """
    import itertools, os, sys
    from datapipes import IterableWrapper
    from instrument.base import drafts
    if sys.argv[1] == "named":
        drafts._NAMELESS = 0
    members = sys.argv[2].split()

    def run(folder):
        made = lambda entry: [(f"{folder}/{name}", [b"wh", b"ole"]) for name in members]
        missing = IterableWrapper([f"{folder}/entry"]).on_disk_cache()
        return list(missing.flatmap(made).end_caching(timeout=0))

    def die_at(moment):
        calls = itertools.count()
        def watch(frame, event, function):
            if event == "c_return" and function.__module__ in ("posix", "fcntl"):
                if function.__name__ != "fspath" and next(calls) == moment:
                    os.kill(os.getpid(), 9)
        sys.setprofile(watch)

    def files(folder):
        return sorted(f"{at}/{name}" for at, _, names in os.walk(folder) for name in names)

    run("warm")
    for moment in itertools.count():
        folder = f"run{moment}"
        if (child := os.fork()) == 0:
            die_at(moment)
            run(folder)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        assert all(open(path).read() == "whole" for path in files(folder) if "/." not in path)
        paths = run(folder)
        assert paths == [f"{folder}/{name}" for name in members], (moment, paths)
        assert all(open(path).read() == "whole" for path in paths)
        assert not [path for path in files(folder) if path.endswith(".part")]
        if status == 0:
            break
        assert status == 9
    print(moment)
"""


@pytest.mark.parametrize("drafts", ["nameless", "named"])
@pytest.mark.parametrize("members", ["entry", "entry/a entry/b", "a entry b"])
def test_a_kill_after_any_system_call_is_recovered_from(python, drafts, members):
    assert int(python(KILLED_AT_EVERY_CALL, drafts, members).stdout) > 10


def test_a_waiter_takes_over_from_a_killed_writer_whose_child_lives_on(maker):
    script = """if True:
        import os, sys
        from datapipes import IterableWrapper
        def hang(name):
            if os.fork() == 0:
                print("writing", flush=True)
            sys.stdin.read()
            os._exit(0)
        list(IterableWrapper(sys.argv[1:]).on_disk_cache().map(hang).end_caching())
    """
    command = [sys.executable, "-c", script, maker.path("a")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ThreadPoolExecutor() as pool, subprocess.Popen(command, **pipes) as writer:
        writer.stdout.readline()
        waiter = pool.submit(texts, maker.files("a"))
        time.sleep(0.1)
        assert maker.calls == []
        writer.send_signal(signal.SIGKILL)
        assert waiter.result(timeout=100) == ["a"]

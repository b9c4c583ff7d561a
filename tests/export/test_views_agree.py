"""The text, the JSON, `top` and the page give one figure for one thing, from totals alone."""

import dataclasses
import json
import re
from html.parser import HTMLParser

import made_up
import pytest
from click.testing import CliRunner
from made_up import MS, STEPS, keeping, loader, over_time, plus, process, serial, slow_call, work
from pytest import approx

import export
from export.cli import report as report_command
from export.cli import top
from export.cli.main import pipespan
from export.html.colours import colour_of
from instrument.base.text import duration
from instrument.reading.tallies import SAMPLES, Samples, Tallies, Tally

TORCH = "/env/lib/python3.12/site-packages/torch/collate.py"


class Page(HTMLParser):
    """Each element, with its text and that of its children."""

    def __init__(self, prof, folder):
        super().__init__()
        self.all, self._open = [], []
        self.feed(export.to_html(prof, folder / "page.html").read_text())

    def handle_starttag(self, tag, attributes):
        element = {"tag": tag, "text": "", "within": list(self._open), **dict(attributes)}
        self.all.append(element)
        self._open += [element] * (tag not in ("meta", "link", "br", "wbr"))

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        for element in self._open:
            element["text"] += data

    def find(self, name, within=None):
        """By tag, class or id."""

        def is_called(element, name):
            return name in (element["tag"], element.get("id"), *element.get("class", "").split())

        return [
            each
            for each in self.all
            if is_called(each, name)
            and (within is None or any(is_called(outer, within) for outer in each["within"]))
        ]

    def texts(self, name, within=None):
        return [" ".join(each["text"].split()) for each in self.find(name, within)]

    def rows(self, within):
        """By the name in the first cell."""
        found = {}
        for cell in self.find("bdi", within):
            row = next((each for each in cell["within"] if each["tag"] == "tr"), None)
            cells = [e["text"] for e in self.find("td", within) if e["within"][-1] is row]
            found.setdefault(cell["text"], cells)
        return found


def printed(command, prof, folder, *options):
    path = export.to_parquet(prof, folder / "run.parquet")
    return (
        CliRunner()
        .invoke(pipespan, [command.command.name, str(path), *options], catch_exceptions=False)
        .stdout
    )


def with_resize(sites, ms, **size):
    """The dataset calls a transform."""
    sites[1].definition.inputs = ["Resize"]
    plus(sites[0], wait_ns=ms * MS * size.get("steps", STEPS), first_wait_ns=ms * MS)
    return [*sites, work("Resize", ms, **size)]


def started_once():
    return [with_resize(loader(10, cpu=8, start=3000), 22)]


def started_in_each_epoch():
    def epoch(start):
        return [loader(5, blocked=30, workers=2, receive=3, start=start, steps=20)]

    return [over_time(epoch(2000), epoch(300), epoch(300))]


def with_garbage_and_a_sampler():
    sites = loader(10, cpu=20, sampler=1)
    return [[sites[0], plus(sites[1], gc_ns=8 * MS * STEPS), *sites[2:]]]


def with_a_busy_device():
    sites = with_resize(loader(10, cpu=30, boot=200), 10)
    plus(sites[0], looks_with_cuda=1, gpu_checked_ns=100, gpu_idle_ns=50)
    return [sites]


def loops_on_ranks():
    def rank(number):
        def epoch():
            training = loader(10, blocked=60 if number == 1 else 25, workers=2, start=90, steps=30)
            held = loader(2, cpu=9, sampler=2, name="DataLoader#2", dataset="Held", steps=8)
            slow_call(training[1], 400 if number == 1 else 0, key="233")
            return [training + held]

        return over_time(epoch(), epoch(), rank=number, host=str(number))

    return [rank(number) for number in range(3)]


def in_a_pool():
    root = made_up.read(made_up.queue("pool", 10, queue="pool", workers=4, buffer=8), 10, 2)
    return [[root, slow_call(work("decode", blocked=48, work_of="pool"), 500, key="a.jpg")]]


RUNS = [
    *(started_once, started_in_each_epoch, with_garbage_and_a_sampler),
    *(with_a_busy_device, loops_on_ranks, in_a_pool),
]


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.__name__)
def test_every_view_has_the_same_figures(run, tmp_path):
    prof = made_up.profile(*run())
    text, page = prof.report(), Page(prof, tmp_path)
    answer = json.loads(printed(report_command, prof, tmp_path, "--json"))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert page.texts("advice") and all(line in lines for line in page.texts("advice"))
    told = [line for line in lines if line.startswith("The wait: ")]
    in_page = page.rows("latency")
    for loop, headline, wait in zip(answer["loops"], page.texts("h1"), told, strict=True):
        assert f"waited for data {loop['wait_fraction']:.0%} of" in headline and headline in text
        assert loop["wait_ns"] / loop["steady_ns"] == approx(loop["wait_fraction"])
        shares = {cause["name"]: f"{cause['share']:.0%}" for cause in loop["causes"]}
        named = dict(re.findall(r"(?:: |, )([^,]+) (\d+%)", wait))
        assert named and named.items() <= shares.items()
        assert loop["causes"][0]["stage"] == loop["bottleneck"]
        for stage in loop["stages"]:
            name, share = stage["name"], f"{stage['share_of_wait']:.0%}"
            row = re.search(rf"^[ └]*{re.escape(name)}  (.*)", text, re.M)[1]
            _, ms, of_wait, _, median, most, *_ = re.split(r"  +", row.strip())
            _, a_step, on_page, _, its_median, _, its_most, *_ = in_page[name]
            assert of_wait == on_page == share == shares.get(name, "0%")
            assert float(ms) == approx(stage["ms_per_step"], abs=0.051)
            assert a_step == duration(stage["ms_per_step"] * MS)
            if stage["call_max_ns"]:
                assert median == its_median == duration(stage["call_p50_ns"])
                assert most == its_most == duration(stage["call_max_ns"])
        for name in named.keys() - {stage["name"] for stage in loop["stages"]}:
            assert f"{name} {named[name]}" in page.texts("chip") or in_page[name][2] == named[name]
    samples = [each["sample"] for each in answer["stragglers"]]
    assert page.texts("bdi", "stragglers")[::2] == samples
    assert set(re.findall(r"(?:Stragglers:|\n {11}) (.+?) took", text)) == set(samples)

    screen = printed(top, prof, tmp_path)
    assert told[0] in screen and f"data {answer['wait_fraction']:.0%} of the time" in screen
    for stage in answer["loops"][0]["stages"]:
        row = re.search(rf"^{re.escape(stage['name'])}  .*", screen, re.M)[0]
        assert f" {stage['ms_per_step']:,.3f} " in row and f" {stage['share_of_wait']:.0%} " in row


def test_start_up_that_came_once_is_no_share_of_the_wait():
    found = made_up.diagnose(*started_once())
    assert made_up.shares(found) == {("stage", "Resize"): 0.73, ("stage", "Photos"): 0.27}
    assert (found.wait_ns, found.once_ns) == (approx(30 * MS * STEPS), approx(3000 * MS))


def test_a_step_has_the_verdicts_wait_where_a_device_hid_some():
    sites = loader(10, cpu=30)
    plus(sites[0], looks_with_cuda=1, gpu_checked_ns=100, gpu_idle_ns=4, gaps=1, gaps_ns=10 * MS)
    text = made_up.report(keeping(sites, "DataLoader", {"step:forward:0:": [10 * MS]}))
    assert "waited for data 3% " in text and "data 3% (and 72% while the device was busy)" in text


def test_sums_over_workers_and_one_ranks_figures_are_marked(tmp_path):
    prof, alone = made_up.profile(*loops_on_ranks()), made_up.profile(*started_once())
    page = Page(prof, tmp_path)
    for view in prof.report(), page.texts("latency")[0], printed(top, prof, tmp_path):
        assert "are rank 1's. The others cover all 3 ranks" in view and "the sum over them" in view
    assert "Photos 60 ms a step summed over 2 workers" in " ".join(page.texts("node"))
    assert "rank" not in alone.report() and "the sum" not in alone.report()


def test_a_loops_chart_leaves_out_the_time_in_which_it_did_not_run(tmp_path):
    run = over_time(*([serial(5, cpu=5, steps=10)] for _ in range(4)))
    later = [each._replace(at=each.at + 60_000 * MS) for each in run.history.moments[1:]]
    later[1:] = [each._replace(ended=each.at) for each in later[1:]]
    moments, ended = [run.history.moments[0], *later], run.history.ended + 60_000 * MS
    run.history = dataclasses.replace(run.history, moments=moments, ended=ended)
    page = Page(made_up.profile(run), tmp_path)
    assert [float(each["width"]) for each in page.find("rect")] == approx([25] * 4, abs=0.1)
    assert page.texts("tick")[1].endswith("60 s")


def traced(site, **lines):
    plus(site, traced_calls=10, traced_ns=100 * MS)
    return {f"line:{at}": Tally("work()", [ms * MS, 0]) for at, ms in lines.items()}


def test_the_verdict_cites_the_slow_line_of_the_users_code(tmp_path):
    sites = with_resize(loader(10, cpu=10), 30)
    lines = {
        "Resize": traced(sites[-1], **{f"214::{TORCH}": 100}),
        "Photos": traced(sites[1], **{f"50::{TORCH}": 60, "12::/code/data.py": 40}),
    }
    page = Page(made_up.profile(process(sites, tallies=Tallies(lines))), tmp_path)
    assert page.texts("bdi", "lines") == [
        *("Photos", "data.py:12", "collate.py:50 torch", "Resize", "collate.py:214 torch")
    ]
    sites = loader(10, cpu=10)
    plus(sites[1], traced_calls=10, traced_ns=100 * MS)
    text = made_up.report(process(sites, tallies=Tallies(lines)))
    assert re.search(r"Photos \(data.py:12\) is computing.\n +40%  data.py:12.*\n +60%  col", text)


def test_the_slow_lines_are_those_of_the_rank_that_waits(tmp_path):
    def rank(number, ms, line):
        sites = loader(10, blocked=ms)
        kept = Tallies({"Photos": traced(sites[1], **{f"{line}::/code/data.py": 100})})
        return process(sites, rank=number, tallies=kept)

    prof = made_up.profile(rank(0, 1, 8), rank(1, 1, 8), rank(2, 10, 9))
    (stage,) = [each for each in prof.diagnose().to_dict()["stages"] if each["name"] == "Photos"]
    assert [e["line"] for e in stage["lines"]] == [e.line for e in prof.diagnose().bottleneck.lines]
    assert [each["line"] for each in stage["lines"]] == [9] and "(data.py:9)" in prof.report()
    assert Page(prof, tmp_path).texts("bdi", "lines") == ["Photos", "data.py:9"]


def test_a_cause_keeps_its_colour_and_two_never_look_alike(tmp_path):
    def legend(*costs):
        names = [name for name, _ in costs]
        sites = [
            work(name, ms, inputs=names[at + 1 : at + 2]) for at, (name, ms) in enumerate(costs)
        ]
        made_up.read(sites[0], sum(ms for _, ms in costs), 1)
        page = Page(made_up.profile(over_time([sites])), tmp_path)
        looks = [(each["style"], each.get("class")) for each in page.find("i", "legend")]
        assert len(set(looks)) == len(costs)
        return {name: style for name, (style, _) in zip(page.texts("legend"), looks, strict=True)}

    one = legend(("decode", 30), ("crop", 5))
    assert one.items() <= legend(("read", 50), ("crop", 20), ("decode", 5)).items()
    twin = next(f"s{n}" for n in range(99) if colour_of(f"s{n}") == colour_of("decode"))
    legend(("decode", 30), (twin, 20))


def duplicated(*names, ranks=(None,)):
    """Fed loops whose two workers yield the same, and draw the same random numbers."""
    found, same = [], {SAMPLES: Samples(1, list(range(50))).numbers(), "random:rng": [7, 8]}
    for rank in ranks:
        sites = [loader(50, cpu=1, workers=2, name=f"{each}Loader", dataset=each) for each in names]
        found.append(process([each for some in sites for each in some], rank=rank))
        for name, worker in ((name, worker) for name in names for worker in (0, 1)):
            own = [work(name, steps=0, passes=0)]
            found.append(keeping(own, name, same, rank=rank, worker=worker))
    return made_up.profile(*found)


@pytest.mark.parametrize("ranks", [(None,), range(4)], ids=["alone", "four ranks"])
@pytest.mark.parametrize("names", [["Photos"], ["Photos", "<b>\x1b"]], ids=["one", "two loops"])
def test_wrong_data_comes_first_and_once(names, ranks, tmp_path):
    prof = duplicated(*names, ranks=ranks)
    found, text, page = prof.diagnose(), prof.report(), Page(prof, tmp_path)
    above = text.partition("\n\n")[0].splitlines()
    assert {each.kind for each in found.findings} == {"duplicates", "same_random"}
    assert all(line.startswith("WRONG DATA") for line in above) and "\x1b" not in text
    assert ("Loader over Photos" in above[0]) == (len(names) > 1)
    views = text, page.texts("main")[0], found._repr_html_(), printed(top, prof, tmp_path)
    for each in found.findings:
        start = each.text[:40]
        assert all(v.count(start) == 1 and v.index(start) < v.index("STARVED") for v in views)
    assert page.texts("p", "wrong-data") == above and page.find("wrong-data", "verdict")
    assert page.texts("title")[0] == "pipespan: WRONG DATA, not starved"
    assert "wrong data" in repr(found)


def test_a_healthy_run_says_nothing_of_wrong_data(tmp_path):
    prof = made_up.profile(*started_once())
    assert "WRONG" not in prof.report() + Page(prof, tmp_path).texts("title")[0]


def test_what_all_loops_find_of_the_machine_is_told_once(tmp_path):
    names = [("One", 30), ("Two", 50), ("Three", 70), ("Four", 90)]
    sites = [e for name, ms in names for e in serial(1, cpu=10, no_core=ms, label=name)]
    prof = made_up.profile(sites)
    assert made_up.kinds(prof.diagnose()) == ["busy_host"]
    assert prof.report().count("The machine is busy") == 1
    assert "In Four, Three, Two and 1 more: The machine is busy" in prof.report()
    assert Page(prof, tmp_path).texts("dt") == ["busy host"]
    assert all(made_up.kinds(loop) == ["busy_host"] for loop in prof.diagnose().loops)

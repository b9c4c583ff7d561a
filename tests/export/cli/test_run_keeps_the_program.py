"""Under `pipespan run` or PIPESPAN_DIR a program behaves as without, and is reported on once."""

import os
import pty
import shutil
import signal
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from command import PIPESPAN, items, pipespan, refused, started

import export
import instrument

ROOT = Path(instrument.__file__).parent.parent
RUN = (*PIPESPAN, "run", "-o", "out")
LOOP = """
import os, signal, sys, time
from datapipes import IterableWrapper
list(IterableWrapper(range(10)).named("source"))
"""


@pytest.fixture(scope="module")
def hooked(tmp_path_factory):
    """A Python that has pipespan.pth, and sees the packages that this one does."""
    folder = tmp_path_factory.mktemp("hooked")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "__paths.pth").write_text("\n".join([str(ROOT), *site.getsitepackages()]))
    shutil.copy(ROOT / "export/cli/startup/pipespan.pth", packages)
    return folder / "bin/python"


@pytest.fixture(params=["command", "variable"])
def recorder(request, hooked):
    return RUN if request.param == "command" else ("env", "PIPESPAN_DIR=out", hooked)


def reported(stderr, folder):
    """The one Parquet file, which holds what the run directory does."""
    assert stderr.count("Profiler overhead") == 1, stderr
    (path,) = (folder / "out").glob("*.parquet")
    prof = export.read_parquet(path)
    assert path.name in stderr and items(prof) == items(instrument.load(folder / "out"))
    return prof


@pytest.mark.parametrize("program", [["app/main.py"], ["-m", "app.main"]])
def test_the_program_sees_what_it_would_have(tmp_path, program):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/main.py").write_text(
        LOOP + "print(sys.argv, sys.path, __name__, __file__, __package__, input())\n"
        "print([signal.getsignal(number) for number in range(1, 32)])\n"
        "print(signal.pthread_sigmask(signal.SIG_BLOCK, []))\n"
        "print(os.read(5, 99), flush=True)\n"
        "sys.exit(7)"
    )
    args = [*program, "-o", "x", "--", "--help", "two words", ""]
    shell = ["sh", "-c", 'trap "" HUP; exec "$@" 5<app/main.py', "sh"]
    plain, recorded = (
        subprocess.run(
            [*shell, *start, *args], cwd=tmp_path, input="typed", capture_output=True, text=True
        )
        for start in ([sys.executable], RUN)
    )
    assert recorded.returncode == plain.returncode == 7
    assert recorded.stdout == plain.stdout and "typed" in plain.stdout
    assert items(reported(recorded.stderr, tmp_path)) == {"source": 10}


@pytest.mark.parametrize(
    ("end", "status"),
    [
        ("1 / 0", 1),
        ("os._exit(3)", 3),
        ("__import__('ctypes').string_at(0)", -signal.SIGSEGV),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
    ],
)
def test_any_end_is_reported_and_keeps_its_status(python, tmp_path, recorder, end, status):
    source = LOOP + f"list(IterableWrapper([0]).map(lambda _: {end}).named('fatal'))"
    result = python(source, launcher=recorder, check=False)
    assert result.returncode == status
    assert items(reported(result.stderr, tmp_path))["source"] == 10
    assert ("fatal" in result.stderr.partition("Open at the end")[2]) == (status != 1)


COUNTS_SIGNALS = (
    LOOP
    + """
numbers, wakeup = os.pipe()
os.set_blocking(wakeup, False)
signal.set_wakeup_fd(wakeup)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
print("ready", flush=True)
while (number := os.read(numbers, 1)[0]) != signal.SIGUSR1:
    print(number, flush=True)
"""
)


def test_each_signal_arrives_once_however_it_is_sent(tmp_path):
    (tmp_path / "script.py").write_text(COUNTS_SIGNALS)
    keyboard, terminal = pty.openpty()
    # The first terminal that a new session opens becomes its own.
    own_it = f"import os, sys; open({os.ttyname(terminal)!r}); os.execv(sys.argv[1], sys.argv[1:])"
    with started(sys.executable, "-c", own_it, *RUN, "script.py", cwd=tmp_path) as run:
        assert run.stdout.readline() == "ready\n"
        for send, number in (
            (os.kill, signal.SIGINT),
            (lambda *_: os.write(keyboard, b"\x03"), signal.SIGINT),
            (os.killpg, signal.SIGTERM),
            (os.kill, signal.SIGWINCH),
        ):
            send(run.pid, number)
            if number != signal.SIGWINCH:
                assert run.stdout.readline() == f"{number:d}\n"
        run.send_signal(signal.SIGUSR1)
        assert (run.stdout.read(), run.wait()) == ("", 0)
    os.close(keyboard)
    os.close(terminal)


def test_ctrl_c_is_reported(tmp_path, recorder):
    (tmp_path / "script.py").write_text(LOOP + "print('ready', flush=True)\ntime.sleep(100)")
    with started(*recorder, "script.py", cwd=tmp_path) as run:
        assert run.stdout.readline() == "ready\n"
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait() == -signal.SIGINT
        assert list(tmp_path.glob("out/*.parquet")), "it must be there when the process has ended"
        stderr = run.stderr.read()
    assert stderr.count("KeyboardInterrupt") == 1
    assert items(reported(stderr, tmp_path)) == {"source": 10}


def test_killing_the_command_kills_the_program(tmp_path):
    (tmp_path / "script.py").write_text(LOOP + "print('ready', flush=True)\ntime.sleep(1000)")
    with started(*RUN, "script.py", cwd=tmp_path) as run:
        assert run.stdout.readline() == "ready\n"
        run.kill()
        assert run.stdout.read() == ""


FAMILY = """
import multiprocessing, os, subprocess, sys
from datapipes import IterableWrapper

def work(name):
    list(IterableWrapper(range(5)).named(name))

if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(work("subprocess"))
    for method in ("fork", "spawn", "forkserver"):
        child = multiprocessing.get_context(method).Process(target=work, args=[method])
        child.start()
        child.join()
    os.chdir("/")
    subprocess.run([sys.executable, __file__, "child"], check=True)
"""


def test_every_kind_of_child_is_recorded_once(python, tmp_path, recorder):
    prof = reported(python(FAMILY, launcher=recorder).stderr, tmp_path)
    assert items(prof) == dict.fromkeys(["fork", "spawn", "forkserver", "subprocess"], 5)
    assert len({path.name.partition("-")[0] for path in tmp_path.glob("out/*/*.totals")}) == 2


def test_a_worker_with_another_command_line_joins_its_parents_profile(python, tmp_path):
    """As joblib's do. With a profile of its own, its stages would not be its parent's."""
    source = """
        import multiprocessing
        from multiprocessing import spawn
        from instrument.writing import registry

        def count():
            print(len(registry.active()))

        if __name__ == "__main__":
            start = "import multiprocessing.spawn as s; s.spawn_main(**{})"
            spawn.get_command_line = lambda **fds: [
                spawn.get_executable(), "-c", start.format(fds), "--multiprocessing-fork"
            ]
            multiprocessing.get_context("spawn").Process(target=count).start()
    """
    assert python(source, launcher=RUN).stdout == "1\n"


def test_a_closed_stderr_costs_neither_the_status_nor_the_file(tmp_path):
    (tmp_path / "script.py").write_text(LOOP + "input(); sys.exit(5)")
    with started(*RUN, "script.py", cwd=tmp_path) as run:
        run.stderr.close()
        print(file=run.stdin, flush=True)
        assert run.wait() == 5
    assert items(export.read_parquet(tmp_path / "out")) == {"source": 10}


def test_the_users_modules_stay_theirs(python, tmp_path, recorder):
    (tmp_path / "export.py").write_text("print('their export')")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    source = LOOP + "import export, sitecustomize\nprint(sys.customized, sitecustomize.__file__)"
    result = python(source, launcher=recorder, env={"PYTHONPATH": path})
    assert result.stdout == f"their export\nTrue {tmp_path}/sitecustomize.py\n"
    assert items(reported(result.stderr, tmp_path)) == {"source": 10}


def test_a_program_with_its_own_instrument_module_runs_unrecorded(python, tmp_path):
    (tmp_path / "instrument.py").write_text("print('a cello')")
    result = python("import instrument", launcher=RUN)
    assert result.stdout == "a cello\n" and "is not recorded" in result.stderr


def test_the_programs_own_profiles_leave_the_run_alone(python, tmp_path):
    source = "import instrument\ninstrument.enable()\ninstrument.disable()\ninstrument.disable()"
    result = python(source + LOOP, launcher=(*RUN, "--mode", "summary"))
    prof = reported(result.stderr, tmp_path)
    assert items(prof) == {"source": 10} and not prof.events()


def test_runs_that_share_a_directory_are_reported_apart(python, tmp_path):
    for _ in range(2):
        python(LOOP, launcher=(*PIPESPAN, "run"), env={"PIPESPAN_DIR": "out"})
    files = sorted(tmp_path.glob("out/*.parquet"))
    assert [items(export.read_parquet(file)) for file in files] == [{"source": 10}] * 2


def test_a_run_that_cannot_start_says_why_and_leaves_nothing(tmp_path):
    (tmp_path / "script.py").write_text("print('ran')")
    refused(pipespan("run", "missing.py", cwd=tmp_path), "missing.py")
    refused(pipespan("run", "-o", "script.py/out", "script.py", cwd=tmp_path), "script.py/out")
    refused(pipespan("run", "script.py", cwd=tmp_path, env={"PIPESPAN_MODE": "x"}), "PIPESPAN_MODE")
    assert os.listdir(tmp_path) == ["script.py"]


def test_the_hook_imports_nothing_when_unset(python, hooked):
    source = "import sys; print({'_native', 'instrument'} & sys.modules.keys())"
    assert python(source, launcher=[hooked]).stdout == "set()\n"


@pytest.mark.parametrize(
    ("env", "remark"),
    [
        ({"PIPESPAN_DIR": "out"}, "no stage and no span"),
        ({"PIPESPAN_DIR": "script.py/out"}, "is not recorded"),
        ({"PIPESPAN_DIR": "out", "PIPESPAN_MAX_BYTES": "1G"}, "PIPESPAN_MAX_BYTES"),
    ],
)
def test_the_variable_with_nothing_to_show_costs_one_line(python, tmp_path, hooked, env, remark):
    result = python("print('ran')", launcher=[hooked], env=env)
    (line,) = result.stderr.splitlines()
    assert result.stdout == "ran\n" and remark in line and not list(tmp_path.glob("out/*"))


def test_a_program_that_replaces_itself_is_still_reported(python, tmp_path, recorder):
    source = f"import os, sys; os.execv(sys.executable, [sys.executable, '-c', {LOOP!r}])"
    assert items(reported(python(source, launcher=recorder).stderr, tmp_path)) == {"source": 10}


def test_a_process_left_running_keeps_its_journal(tmp_path, hooked):
    child = f"import instrument; print(flush=True); input(); exec({LOOP!r})"
    starter = f"import subprocess as s, sys; s.Popen([sys.executable, '-c', {child!r}], stdout=-1)"
    argv = ("env", "PIPESPAN_DIR=out", hooked, "-c", starter + ".stdout.readline()")
    with started(*argv, cwd=tmp_path) as program:
        assert program.wait() == 0
        assert "left processes running" in program.communicate("\n")[1]
    assert items(instrument.load(tmp_path / "out")) == {"source": 10}

import runpy
import signal
import sys
import time

import pytest

SCRIPT = """
import sys, time
print(sys.argv[1:], flush=True)
if "fail" in sys.argv:
    sys.exit(7) if sys.argv[-1] == "1" else time.sleep(300)
"""


@pytest.fixture
def launch(apex, tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["multiproc", "script.py", *arguments])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_module("apex.parallel.multiproc", run_name="__main__")
        return stopped.value.code

    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def test_each_copy_gets_its_rank_and_its_log(launch, tmp_path, capfd):
    assert launch("--lr", "-1", "--rank", "9", "--world-size=3", "a b") == 0
    given = "['--lr', '-1', 'a b', '--world-size', '3', '--rank', '{}']\n"
    assert given.format(0) in capfd.readouterr().out
    logs = {path.name: path.read_text() for path in tmp_path.glob("*.log")}
    assert logs == {f"GPU_{rank}.log": given.format(rank) for rank in (1, 2)}


def test_a_cpu_runs_one_copy_by_default(launch, capfd):
    assert launch() == 0
    assert capfd.readouterr().out.endswith("\n['--world-size', '1', '--rank', '0']\n")


def test_a_failed_copy_stops_the_others_and_gives_its_status(launch):
    start = time.monotonic()
    assert launch("fail", "--world-size", "2") == 7
    assert time.monotonic() - start < 200

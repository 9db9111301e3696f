"""The trace, the CSV and the Chrome trace."""

import csv
import json
import tracemalloc

import pytest
import torch
from torch import nn

from apex_adapt import profiler
from tests.profiler.models import HOSTILE_NAMES, full_report
from tests.training import ROOT

V1 = ROOT / "tests/fixtures/trace_v1.json"


def write_all(report, folder):
    report.table()
    for save in (report.save, report.save_csv, report.save_chrome_trace, report.save_html):
        save(folder / save.__name__)


def test_a_saved_trace_loads_as_it_was(tmp_path):
    report = full_report(HOSTILE_NAMES)
    report.save(tmp_path / "trace.json")
    assert all(getattr(report, name) for name in ("ops", "faults", "scales", "gradients"))
    assert profiler.load(tmp_path / "trace.json") == report


def test_version_1_still_opens(tmp_path):
    report = profiler.load(V1)
    assert [(fault.kind, fault.module) for fault in report.faults] == [("data", "first")]
    assert sum(op.flops for op in report.ops if op.kind == "matmul") == 5 * 2 * 8 * 16 * 16
    assert (len(report.scales), len(report.gradients)) == (3, 6)
    write_all(report, tmp_path)


def edited(edit):
    document = json.loads(V1.read_text())
    edit(document)
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "is empty"),
        (lambda: V1.read_bytes()[:-50], "cut short"),
        (lambda: b"\x80\x02pickle", "not a trace"),
        (lambda: b"[" * 100_000, "not a trace"),
        (lambda: b'{"traceEvents": []}', "is a Chrome trace"),
        (lambda: b"SQLite format 3\0\xff", "nvprof"),
        (lambda: edited(lambda x: x.update(version=2)), "version 2.*newer apex-adapt"),
        (lambda: edited(lambda x: x.update(version="1")), "damaged: its format version"),
        (lambda: edited(lambda x: x.pop("limits")), "no limits"),
        (lambda: edited(lambda x: x["ops"].pop("flops")), "wrong columns"),
        (lambda: edited(lambda x: x["ops"]["name"].pop()), "differ in length"),
        (lambda: edited(lambda x: x["ops"]["forward"].__setitem__(0, 10**6)), "refers to an op"),
    ],
)
def test_another_file_gets_a_clear_error(tmp_path, content, message):
    path = tmp_path / "other.json"
    path.write_bytes(content())
    with pytest.raises(profiler.TraceError, match=f"other.json.*{message}"):
        profiler.load(path)


@pytest.mark.parametrize(
    ("start", "message"),
    [(V1.read_bytes()[:200], "larger than 512 MiB"), (b'{"traceEvents":[', "is a Chrome trace")],
    ids=["ours", "foreign"],
)
def test_a_huge_file_is_refused_in_little_memory(tmp_path, start, message):
    with open(tmp_path / "huge.json", "wb") as file:
        file.write(start)
        file.truncate(1 << 30)  # a hole, which takes no room on the disk
    tracemalloc.start()
    try:
        with pytest.raises(profiler.TraceError, match=message):
            profiler.load(file.name)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_large_trace_opens_after_another_tool_has_rewritten_it(tmp_path, encoding):
    text = json.dumps(json.loads(V1.read_text()), sort_keys=True, indent=1) + " " * (9 << 20)
    (tmp_path / "trace.json").write_text(text, encoding=encoding)
    assert profiler.load(tmp_path / "trace.json") == profiler.load(V1)


@pytest.mark.parametrize("value", [None, "x", -1, 0, 10**30, 5e-324, float("nan"), [1]])
def test_any_damaged_value_is_refused_or_reported(tmp_path, value):
    document, path = json.loads(V1.read_text()), tmp_path / "damaged.json"
    tables = [table for table in document.values() if isinstance(table, dict)]
    cells = [(column, 0) for table in tables for column in table.values()]
    refused = 0
    for holder, key in [*cells, *((document, key) for key in document)]:
        kept, holder[key] = holder[key], value
        path.write_text(json.dumps(document))
        holder[key] = kept
        try:
            report = profiler.load(path)
        except profiler.TraceError:
            refused += 1
        else:
            write_all(report, tmp_path)
    assert refused > 10


def test_the_csv_has_a_row_per_op_and_no_formula(tmp_path):
    report = full_report(HOSTILE_NAMES)
    report.save_csv(tmp_path / "ops.csv")
    with open(tmp_path / "ops.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["flops"]) for row in rows] == [op.flops for op in report.ops]
    assert {HOSTILE_NAMES[0], f"'{HOSTILE_NAMES[1]}"} < {row["module"] for row in rows}
    row = next(row for row in rows if row["name"] == "aten::addmm")
    seconds = int(row["time_ns"]) / 1e9
    assert float(row["flops_per_s"]) == pytest.approx(int(row["flops"]) / seconds, rel=1e-3)
    assert float(row["of_limit"]) == pytest.approx(int(row["bytes"]) / 2e10 / seconds, rel=1e-3)


def test_the_table_spells_out_control_characters():
    model = nn.ModuleDict({"\x1b[2Jgone\n": nn.Linear(2, 2)})
    with profiler.profile(model) as report:
        next(model.children())(torch.ones(1, 2))
    assert "\x1b" not in str(report)
    assert r"\x1b[2Jgone\n " in str(report)


def test_the_chrome_trace_nests_ops_in_modules_and_links_backward(tmp_path):
    full_report().save_chrome_trace(tmp_path / "timeline.json")
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    module, op = (next(x for x in events if x["name"] == name) for name in ("first", "aten::addmm"))
    assert module["ts"] < op["ts"] < op["ts"] + op["dur"] < module["ts"] + module["dur"]
    arrows = {x["id"] for x in events if x["ph"] == "s" and x["ts"] == op["ts"]}
    ends = {x["ts"] for x in events if x["ph"] == "f" and x["id"] in arrows}
    assert "aten::mm" in {x["name"] for x in events if x.get("ts") in ends}

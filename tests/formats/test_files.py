"""Files as people bring them, and files that we refuse."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_gpuprof import GPUProfiler, load
from lightning_gpuprof.cli import main
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import files
from tests.formats.test_foreign_traces import event, kernel
from tests.support.training import Task, batches, trainer

BOM = b"\xef\xbb\xbf"


def events(name="gemm", count=1):
    found = []
    for start in range(0, 100 * count, 100):
        found.append(event("cpu_op", "aten::mm", start, 9, **{"Input Dims": [[2, 3], [3, 4]], "nested": [{}, {}]}))
        found += kernel(name, start + 2, start + 5, 10)
    return found


TRACE = json.dumps({"schemaVersion": 1, "traceEvents": events(), "traceName": "x"}, indent=1).encode()


def forward(content):
    Path("trace.dat").write_bytes(content)
    cost = load("trace.dat").to_dict()["phases"]["forward"]
    return cost["flops"], cost["kernels"], round(cost["time_s"] * 1e6)


@pytest.mark.parametrize(
    "content",
    [
        TRACE,
        BOM + TRACE.replace(b"\n", b"\r\n"),
        gzip.compress(BOM + TRACE),
        lzma.compress(TRACE),
        bz2.compress(TRACE),
        json.dumps(events()).encode(),
        TRACE.replace(b'"nested"', b'"bandwidth": NaN, "rate": -Infinity, "nested"'),
        TRACE.replace(b'"nested"', b'"bandwidth": nan, "rate": inf, "nested"'),
        TRACE.replace(b"gemm", b"ge\xff\x01mm\\ud800"),
        TRACE.replace(b'"ts": 5', b'"ts": "5"'),
        TRACE.replace(b'"schemaVersion": 1', b'"note": {"traceEvents": []}'),
    ],
    ids=range(11),
)
def test_the_same_trace_in_other_forms(content):
    assert forward(content) == (48, 1, 10)


@given(st.text(max_size=20) | st.just('"}, {"ph": "X"}, {'), st.integers(1, 6), st.integers(16, 400), st.booleans())
def test_blocks_may_end_anywhere(name, count, block, bare):
    listed = events(f"k{name}", count)
    content = json.dumps(listed if bare else {"traceEvents": listed, "after": [{"a": 1}, {"b": 2}]}).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_BLOCK_BYTES", block)
        assert forward(content) == (48 * count, count, 10 * count)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    profiler = GPUProfiler(steps="1-2", dirpath=tmp_path_factory.mktemp("saved"))
    trainer(profiler).fit(Task(), batches(3))
    return (profiler.result.path / "rank0.jsonl").read_bytes()


@given(st.data())
def test_damage_gives_a_result_or_our_error(saved, data):
    content = data.draw(st.sampled_from([TRACE, saved, gzip.compress(TRACE, mtime=0)]))
    start = data.draw(st.integers(0, len(content)))
    junk = data.draw(st.binary(max_size=3) | st.sampled_from([b"null", b"-", b"1e999", b"[]", b'""', b"9" * 400]))
    Path("damaged").write_bytes(
        content[:start] + junk + content[start + data.draw(st.sampled_from([0, 1, 2, 10**6])) :]
    )
    try:
        result = load("damaged")
    except InputError as error:
        assert "damaged" in str(error)
    else:
        assert result.to_dict()["steps"]
        assert "Timer" in str(result)


def test_a_number_too_large_for_a_float_is_damage(saved):
    Path("damaged").write_bytes(saved.replace(b'"param_bytes":', b'"param_bytes":' + b"9" * 400))
    with pytest.raises(InputError, match="100 digits"):
        load("damaged")


def test_a_size_too_large_for_a_float_leaves_its_matmul_uncounted():
    Path("damaged").write_bytes(re.sub(rb'("Input Dims":[\s\[]+)', rb"\g<1>" + b"9" * 400, TRACE))
    assert [entry["op"] for entry in load("damaged").to_dict()["uncounted"]] == ["aten::mm"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (TRACE[:-40], "cut off"),
        (gzip.compress(TRACE)[:-20], "cut off"),
        (b"\x1f\x8b" + b"x" * 50, "damaged"),
        (b"\x89PNG\r\n", "not a file that we can read"),
        (b'{"loss": 0.3}', "no traceEvents"),
        (b"[1, 2, 3]", "not a torch.profiler trace"),
        (b'{"traceEvents": []}', "no operators or kernels"),
        (b'{"traceEvents": [{"x": ' + b"[" * 100_000, "nests deeper"),
        (b'{"record": "header", "format_version": 7, "new": []}\n', "format version 7"),
        (b'{"format_version": 1, "phases": {}, "layers": []}', "summary"),
        (b'{"record":"header","format_version":1,"name":"x","timer":"cpu"}\n', "no finished step"),
    ],
    ids=range(13),
)
def test_bad_input_gets_one_message_and_exit_code_2(content, words, capsys):
    if content is not None:
        Path("input.json").write_bytes(content)
    assert main(["report", "input.json", "--format", "json"]) == 2
    output = capsys.readouterr()
    assert output.out == ""
    (line,) = output.err.splitlines()
    assert "input.json" in line
    assert words in line


def test_an_empty_folder_is_bad_input(capsys):
    assert main(["report", "."]) == 2
    assert "no profile and no trace" in capsys.readouterr().err
    assert main(["report", ""]) == 2
    assert "path is empty" in capsys.readouterr().err


@pytest.mark.parametrize("filling", [b" ", b"{},", b"\0"])
def test_a_compression_bomb_is_refused_after_little_of_it(filling, monkeypatch):
    member = gzip.compress(filling * (2**24 // len(filling)))
    Path("bomb.json.gz").write_bytes(gzip.compress(b'{"traceEvents": [') + member * 600)  # 10 GB
    sizes, read = [], gzip.GzipFile.read
    monkeypatch.setattr(gzip.GzipFile, "read", lambda self, size: sizes.append(size) or read(self, size))
    with pytest.raises(InputError, match=r"400 times|limit of 32 MiB"):
        load("bomb.json.gz")
    assert sum(sizes) < 2**26


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_read_shows_progress_on_a_terminal_only(terminal, monkeypatch):
    stream, seconds = io.StringIO(), iter(range(0, 1000, 2))
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(files, "time", type("Time", (), {"monotonic": lambda: next(seconds)}))
    forward(TRACE)
    assert ("100%" in stream.getvalue()) == terminal

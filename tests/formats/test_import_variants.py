"""Files as people save them read like clean ones, and no damage to one is ever a crash."""

import contextlib
import json
import re
from pathlib import Path

import pytest
from history_files import ACCURACY, PERFORMANCE, file_of
from hypothesis import given, settings
from hypothesis import strategies as st

from speedtrap.core.errors import UserError
from speedtrap.formats import readers
from speedtrap.formats.common.csv_table import CsvTable, csv_text
from speedtrap.formats.common.json_values import Problems
from speedtrap.formats.common.parsed import iso_time
from speedtrap.formats.importer import Given, part_of
from speedtrap.formats.upstream.expected import ExpectedFile
from speedtrap.store.imported import merge

SAMPLES = {
    file_of("performance"): PERFORMANCE,
    file_of("accuracy"): ACCURACY,
    "gpt_fast_benchmark.csv": "name,metric,target,actual,dtype,device,arch,is_model\n"
    "gemv,token_per_sec,94,100.25,int8,cuda,G,False\n",
    "tidy.csv": "run,suite,workload,config,mode,dtype,device,status,speedup\nr,s,w,c,training,amp,cpu,pass,1.25\n",
}
V3 = json.dumps(
    {
        "benchmark": {"name": "TorchInductor", "extra_info": {"batch_size": 4, "output": file_of("performance")}},
        "model": {"name": "m", "origins": ["torchbench"]},
        "metric": {"name": "speedup", "benchmark_values": [1.5], "target_value": 2},
        "timestamp": 1700000000,
    }
)
quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def semicolons(text):
    return text.replace(",", ";")


CHANGES = {
    "semicolons": semicolons,
    "decimal commas": lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", semicolons(text)),
    "quoted decimal commas": lambda text: re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', text),
    "tabs": lambda text: text.replace(",", "\t"),
    "mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "title": lambda text: "Results, last night\n\n" + text,
    "title and semicolons": lambda text: "sep=;\nResults, last night\n" + semicolons(text),
    "capitals": lambda text: text.partition("\n")[0].upper() + "\n" + text.partition("\n")[2].replace("pass", "PASS"),
    "blank rows": each_line(lambda line: f"{line}\n\n,,,\n  "),
    "spaces": each_line(lambda line: line.replace(",", " , ")),
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "trailing separator": each_line(lambda line: line + ","),
    "no last line end": str.rstrip,
    "joined": lambda text: text + text.partition("\n")[0] + "\n",
}


def read(name, content):
    return merge("run", [part_of(found, name, Given()) for found in readers.read(name, content, Problems())])


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", SAMPLES)
def test_it_reads_like_the_clean_file(name, change):
    assert read(name, CHANGES[change](SAMPLES[name]).encode()) == read(name, SAMPLES[name].encode())


@pytest.mark.parametrize("change", CHANGES)
def test_expected_results_read_like_the_clean_file(change):
    file = ExpectedFile(Path("x.csv"), CHANGES[change]("name,accuracy,graph_breaks\na,fail_to_run,6\n").encode())
    assert [entry.cells for entry in file.entries] == [{"name": "a", "accuracy": "fail_to_run", "graph_breaks": "6"}]


@pytest.mark.parametrize("text", ["1234.5", '"1,234.5"', '"1.234,5"', "1\xa0234.5", "1.2345E+03"])
def test_numbers_that_cannot_be_mistaken(text):
    (outcome,) = read("a.csv", f"dev,name,speedup,abs_latency\ncuda,a,1,{text}\n".encode()).outcomes
    assert outcome.metrics["latency_ms"] == 1234.5


@pytest.mark.parametrize("text", ["2024-02-14", "14/02/2024", "2/14/2024", "14.02.2024", "14 Feb 2024"])
def test_dates_that_cannot_be_mistaken(text):
    assert iso_time(text) == "2024-02-14"


def test_points_among_decimal_commas_are_refused():
    with pytest.raises(UserError, match=r"line 2: batch_size is '1\.024', but other numbers have a decimal comma"):
        read("a.csv", b"dev;name;batch_size;speedup\ncuda;a;1.024;1,5\n")


@quick
@given(st.sampled_from([*SAMPLES.items(), ("a.json", V3)]), st.data())
def test_damage_is_read_or_refused(sample, data):
    name, content = sample[0], sample[1].encode()
    pieces = st.sampled_from(
        [b"", b",", b";", b'"', b"\n", b"\0", b"\xff", b"-", b"e999", b"nan", b"[", b"\\ud800", b"9" * 30]
    )
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        content = content[:start] + data.draw(pieces) + content[start + data.draw(st.integers(0, 8)) :]
    with contextlib.suppress(UserError):
        for outcome in read(name, content).outcomes:
            assert outcome.metrics.get("speedup") != 0
    with contextlib.suppress(UserError):
        ExpectedFile(Path(name), content)


@quick
@given(st.text("=+-@'\"#,;a 1", min_size=1).filter(lambda text: text == text.strip()), st.floats(-1e20, 1e20))
def test_what_we_write_reads_back_and_is_never_a_formula(text, number):
    written = csv_text([["first", "second", "third", *"abcdefghijklmnopqrstuvwxyz"], [text, text, number]])
    assert not re.match(r'"?[=+\-@]', written.splitlines()[1])
    table = CsvTable(written.encode())
    first, second, third = table.rows[1].cells
    assert (first, second, table.number(third, "")) == (text, text, number)

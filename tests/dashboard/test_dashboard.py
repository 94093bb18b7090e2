"""The dashboard's server, its export, and its data files."""

import json
import math
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
import showcase
from click.testing import CliRunner
from dashboard_helpers import content_of, serving
from history_files import Tool
from nights import Nights

from speedtrap.analysis.findings.review import review
from speedtrap.cli import main
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.diagnostics import short_path
from speedtrap.core.environment import Environment, Machine
from speedtrap.core.errors import UserError
from speedtrap.dashboard.encoding import file_id, script
from speedtrap.dashboard.export import export_site
from speedtrap.dashboard.lines import Lines
from speedtrap.dashboard.privacy import Censor, without_paths
from speedtrap.dashboard.site_data import SiteData
from speedtrap.store import Store

CELL = Cell("suite", "model", "default", "inference", "float32", "cuda")


def add(store, name, day, *outcomes, **facts):
    showcase.add_run(
        store, name, f"2025-01-{day:02}", outcomes or [Outcome(CELL, Status.PASS, metrics={"speedup": 2})], **facts
    )


@pytest.fixture
def store(tmp_path):
    made = Store(tmp_path / "store")
    add(made, "first", 1)
    return made


def client_of(address):
    return httpx.Client(base_url=address, trust_env=False, timeout=60)


def data(store, name):
    return content_of(SiteData(store, live=True, private=True).script(name).decode())


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_server_refuses_foreign_hosts_and_writes(store):
    with serving(store, ["bench.example"]) as address, client_of(address) as client:
        port = urlsplit(address).port
        for host in (f"localhost:{port}", f"[::1]:{port}", "LOCALHOST", "bench.example"):
            assert client.get("/data/site.js", headers={"Host": host}).status_code == 200
        for host in ("other.example", f"localhost.other.example:{port}", "localhost@other.example", "192.0.2.1", ""):
            for path in ("/", "/data/site.js"):
                refused = client.get(path, headers={"Host": host})
                assert (refused.status_code, "first" in refused.text) == (400, False)
        for method in ("POST", "PUT", "DELETE"):
            assert {client.request(method, path).status_code for path in ("/", "/data/site.js")} == {405}
        assert client.get("/data/site.js").headers["Cross-Origin-Resource-Policy"] == "same-origin"


def test_the_server_gives_out_nothing_beyond_the_store(store, tmp_path):
    (outside := tmp_path / "outside.txt").write_text("not for readers")
    logs = ["logs/cell.log", "../../../outside.txt", str(outside), "logs/link.log", "logs"]
    outcomes = [
        Outcome(Cell("suite", f"m{n}", "default", "inference", "amp", "cpu"), Status.CRASH, log=log)
        for n, log in enumerate(logs)
    ]
    add(store, "second", 2, *outcomes)
    (store.folder("second") / "logs/link.log").symlink_to(outside)
    assert not store.log_path("second", replace(outcomes[0], log="logs/\0"))
    for arguments in (["--log"], ["m1"], ["m2"], ["m3"]):
        shown = CliRunner().invoke(main, ["show", "second", *arguments, "--store", str(store.path)])
        assert shown.exit_code == 0 and "not for readers" not in shown.output
        assert ("Compiled 3 graphs" in shown.output) is (arguments == ["--log"])
    with serving(store) as address, client_of(address) as client:
        replies = [client.get(f"/data/log-{file_id('second')}-{number}.js") for number in range(len(logs) + 1)]
        assert [reply.status_code for reply in replies] == [200, 404, 404, 404, 404, 404]
        assert "Compiled 3 graphs" in replies[0].text
        for path in (
            "/%2e%2e/server.py",
            "/data/..%2f..%2fstore.json",
            "/store.json",
            f"/{outside}",
            "/data/nothing.js",
            "/%00",
        ):
            assert client.get(address.rstrip("/") + path).status_code == 404, path


def test_a_damaged_run_is_named_and_the_others_still_show(store):
    add(store, "second", 2)
    (store.folder("second") / "plan.json").write_text("{")
    site = data(store, "site")
    assert [run["name"] for run in site["runs"]] == ["first"]
    assert "second" in site["problems"][0]


@pytest.mark.slow
def test_twenty_readers_during_an_import_see_no_error_and_then_the_new_runs(cli):
    store, nights = Store(cli.store, may_be_absent=True), 8
    for night in range(nights):
        (
            folder := cli.folder
            / "in"
            / (date(2025, 1, 1) + timedelta(night)).strftime("day_%j_%d_%m_%y_performance_amp_1")
        ).mkdir(parents=True)
        rows = "".join(f"cuda,model{number},8,1.5,20\n" for number in range(300))
        (folder / "inductor_torchbench_amp_training_cuda_performance.csv").write_text(
            f"dev,name,batch_size,speedup,abs_latency\n{rows}"
        )

    def read(address, importing):
        with client_of(address) as client:
            while True:
                was_over = importing.poll() is not None
                site = content_of(client.get("/data/site.js").raise_for_status().text)
                for name in ["summaries", *(f"run-{run['id']}" for run in site["runs"][-1:])]:
                    content_of(client.get(f"/data/{name}.js").raise_for_status().text)
                assert site["problems"] == []
                if was_over and (len(site["runs"]) == nights or importing.returncode):
                    return len(site["runs"])

    with serving(store) as address, ThreadPoolExecutor(20) as pool:
        importing = subprocess.Popen(cli.command("import", cli.folder / "in"), env=cli.variables())
        assert list(pool.map(read, [address] * 20, [importing] * 20)) == [nights] * 20


@pytest.mark.slow
def test_the_command_serves_on_loopback_and_exports(cli):
    Store(cli.store).prepare()
    with subprocess.Popen(
        cli.command("dashboard", "--port", 0), env=cli.variables(), stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = server.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            assert "<title>speedtrap" in client_of(address).get("/").text
            assert "Try another" in cli("dashboard", "--port", urlsplit(address).port, code=2).stderr
        finally:
            server.terminate()
    assert not (cli.store / "index.sqlite").exists()
    assert cli("dashboard", "--out", "site").stdout.strip() == str(cli.folder / "site/index.html")


def test_an_export_leaves_logs_and_local_paths_out_unless_asked(tmp_path):
    store = Store(tmp_path / "store")
    for night in (showcase.BREAKAGE - 1, showcase.BREAKAGE + 1):
        showcase.add_night(store, night, showcase.first_day())
    add(store, "damaged", 1)
    (store.folder("damaged") / "plan.json").write_text("{")
    private = [b"someone", b"Compiled 3 graphs", str(tmp_path).encode()]
    out = export_site(store, tmp_path / "site", logs=True).parent
    assert all(word in b"".join(files_in(out).values()) for word in private)
    published = b"".join(files_in(export_site(store, out).parent).values())
    assert [word for word in [*private, b"bench-host"] if word in published] == []
    assert "illegal memory access in" in published.decode() and "…/yolo.py" in published.decode()


def test_an_export_touches_only_its_own_files(store, tmp_path):
    out = tmp_path / "site"
    (out / "data").mkdir(parents=True)
    for name in ("CNAME", "data/run-mine.js", "data/notes.txt"):
        (out / name).write_text("mine")
    mine = files_in(out)
    add(store, "second", 2)
    export_site(store, out)
    store.folder("second").rename(tmp_path / "removed")
    export_site(store, out)
    assert mine.items() <= files_in(out).items()
    assert {path.name for path in out.glob("data/run-*")} == {"run-mine.js", f"run-{file_id('first')}.js"}


@pytest.mark.parametrize("name", ["index.html", "scripts/app.js", "data/site.js", "data"])
@pytest.mark.parametrize("is_link", [False, True])
def test_an_export_stops_at_a_file_in_its_way(store, tmp_path, name, is_link):
    out, target = tmp_path / "site", tmp_path / "target"
    target.write_text("mine")
    (out / name).parent.mkdir(parents=True)
    (out / name).symlink_to(target) if is_link else (out / name).write_text("mine")
    with pytest.raises(UserError, match="in the way"):
        export_site(store, out)
    assert files_in(out) == {out / name: b"mine"}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('File "/home/jo/work/model.py", line 3', 'File "…/model.py", line 3'),
        ("g++ /tmp/x/a.cpp -I/opt/env/include -o /tmp/x/a.so", "g++ …/a.cpp -I…/include -o …/a.so"),
        ("PATH=/srv/a/bin:/srv/b/lib\n/Users/Jo Doe/My Models/net.py:Net", "PATH=…/bin:…/lib\n…/net.py:Net"),
        (r"'a\n/home/jo/x.py' </srv/a/b.py>", r"'a\n…/x.py' <…/b.py>"),
        ("in /home/jo, ~/models/a.py and file:///srv/a/b.py", "in …/, …/a.py and …/b.py"),
        (r"'failed:\n/srv/jo/x.py' 'a\t/srv/jo/y.py'", r"'failed:\n…/x.py' 'a\t…/y.py'"),
        (
            "g++ -isystem/srv/jo/include -o/srv/jo/a.so \x1b[01m/srv/jo/a.cpp",
            "g++ -isystem…/include -o…/a.so \x1b[01m…/a.cpp",
        ),
        ("in ../../jo/net.py, and .../jo/net.py: failed./srv/jo/x", "in …/net.py, and …/net.py: failed.…/x"),
        ("/tmp/torchinductor_jo or /data/users/jo, /scratch/jo", "…/ or …/, …/"),
        *[
            (same, same)
            for same in ("google/bert/large", "950 GB/s", "https://github.com/a/b/c", "a / b / c", "</b></i>")
        ],
    ],
)
def test_paths_are_cut_to_their_last_name(text, shown):
    assert without_paths(text) == shown


def test_a_guard_in_a_failure_s_reason_is_not_published():
    told = "hit config.recompile_limit (8), function: 'forward' (m.py:3)"
    content = {"reasons": [f"{told}, last reason: 0/7: customer == 'acme'"]}
    assert Censor([]).encoded(content, lambda it: json.dumps(it).encode()) == json.dumps({"reasons": [told]}).encode()


@pytest.mark.parametrize(("here", "shown"), [("/", "m.py"), ("/home", "m.py"), ("/home/ada", "project/m.py")])
def test_a_relative_path_names_no_home(monkeypatch, here, shown):
    monkeypatch.setattr(Path, "cwd", lambda: Path(here))
    assert short_path("/home/ada/project/m.py") == shown


def test_an_export_has_no_host_name_and_no_path_in_any_text(tmp_path):
    store, reason = Store(tmp_path / "store"), "NCCL on Rack7.corp.example:29500 (via shard-host): 'a\\nrack7' racks"
    failed = Outcome(CELL, Status.CRASH, reason, notes=["on rack7"], graph_break_reasons={"at rack7 in /srv/a/b.py": 1})
    same_name = Outcome(replace(CELL, suite="rack7", workload="/srv/a/net.py"), Status.PASS)
    same_name.evidence["host"] = "shard-host"
    add(store, "first", 1, failed, same_name, environment=Environment(Machine(host="rack7.corp.example")))
    published = b"".join(files_in(export_site(store, tmp_path / "site").parent / "data").values()).decode()
    assert "NCCL on [host]:29500 (via [host])" in published and "racks" in published and "…/net.py" in published
    # A suite that happens to have a host's name keeps it, since the page finds things by it.
    assert 'suite\\":\\"rack7' in published
    rest = published.replace('\\"rack7\\"', "").replace("run rack7:", "").lower()
    assert [word for word in ("rack7", "corp.example", "shard-host", "/srv") if word in rest] == []


def test_a_wrong_or_empty_store_never_empties_a_site(store, tmp_path):
    before = files_in(out := export_site(store, tmp_path / "site").parent)
    assert "no store at" in Tool(tmp_path / "stroe")("dashboard", "--out", out, code=2).stderr
    (empty := Tool(tmp_path / "empty")).store.prepare()
    assert "would empty the site" in empty("dashboard", "--out", out, code=2).stderr
    assert files_in(out) == before


def test_figures_keep_five_digits_and_a_gap_is_null():
    draw = random.Random(1)
    values = [draw.uniform(-1, 1) * 10 ** draw.randint(-15, 15) for _ in range(2000)]
    *shown, zero, gap, endless = content_of(script("1", np.array([*values, 0, math.nan, math.inf])).decode())
    assert shown == [float(f"{value:.5g}") for value in values]
    assert (zero, gap, endless) == (0, None, None)


def test_a_weekly_config_meets_the_nearest_nightly_run_on_its_own_machine(tmp_path):
    def timed(workload, config, latency, compile_s, status=Status.PASS):
        return Outcome(
            Cell("suite", workload, config, "inference", "amp", "cuda"),
            status,
            metrics={"latency_ms": latency, "compile_s": compile_s},
        )

    store, models = Store(tmp_path), {"gains": 8, "same": 9.99, "loses": 14}
    for day, latency in ((1, 50), (4, 10), (9, 70)):
        add(store, f"night-{day}", day, *(timed(name, "default", latency, 30) for name in [*models, "breaks"]))
    tuned = [timed(name, "max_autotune", latency, 120) for name, latency in models.items()]
    add(store, "week", 5, *tuned, timed("breaks", "max_autotune", 1, 1, Status.WRONG), plan="weekly")
    add(
        store,
        "elsewhere",
        6,
        timed("gains", "max_autotune", 1, 1),
        environment=Environment(Machine(accelerator="other")),
    )
    found = data(store, "configs-0-1")
    payoffs = {each["cell"]["workload"]: (each["moved"], each["calls"]) for each in found["tradeoffs"]}
    assert payoffs == {"gains": (True, 45_000), "same": (False, None), "loses": (True, None)}
    assert [each["cell"]["workload"] for each in found["one_sided"]] == ["breaks"]


def test_the_page_loads_every_asset_of_the_package_and_no_other(store, tmp_path):
    page = export_site(store, tmp_path / "site")
    named = {page.parent / path for path in re.findall(r'(?:src|href)="(?!data:|#)([^"]+)"', page.read_text())}
    assert named == {path for path in files_in(page.parent) if path != page and path.parent.name != "data"}


def test_an_edited_workload_starts_a_new_line_with_its_own_band_and_changes(tmp_path):
    nights = Nights(tmp_path, ["gpt"], ["default"])
    nights.add(8)
    nights.add(6, {"gpt": 2})
    nights.add(7, {"gpt": 5}, workload_hash="v2")
    old, new = Lines(review(nights.store)).of_tracks([0], "latency_ms")
    assert (old["runs"].tolist(), new["runs"].tolist()) == (list(range(14)), list(range(14, 21)))
    assert [[change["run"] for change in line["series"][0]["changes"]] for line in (old, new)] == [[8], []]
    assert [[band[:2] for band in line["series"][0]["bands"]] for line in (old, new)] == [[(0, 7), (8, 13)], [(14, 20)]]

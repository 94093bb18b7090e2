import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid

import pytest
from history_files import NIGHT, NIGHT_FILES, Tool, add_run, outcome, plan_run, snapshot, write
from nights import Nights

from speedtrap.store.decision import PINNED, Decision

KEYS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret-0123", "AWS_REGION": "us-east-1"}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """SeaweedFS on loopback, with one bucket."""
    pytest.importorskip("obstore")
    if not shutil.which("weed"):
        pytest.skip("needs `weed`, from conda-forge's seaweedfs")
    folder = tmp_path_factory.mktemp("s3")
    keys = {"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    write(folder, {"s3.json": json.dumps({"identities": [identity]})})
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.config=s3.json -s3.port.iceberg=0 -master.telemetry=false"
    sizes = "-dir=. -volume.max=50 -master.volumeSizeLimitMB=16"
    command = ["weed", "server", *options.split(), *sizes.split(), *(f"-{name}={port}" for name, port in ports.items())]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            first_object = f"http://127.0.0.1:{ports['filer.port']}/buckets/team/ready"
            for _ in range(600):
                with contextlib.suppress(OSError):
                    socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
                    direct.open(urllib.request.Request(first_object, b"ready", method="PUT")).close()
                    break
                time.sleep(0.1)
            else:
                pytest.fail((folder / "log").read_text())
            yield f"http://127.0.0.1:{ports['s3.port']}"
        finally:
            server.kill()


@pytest.fixture
def bucket(endpoint, monkeypatch, tmp_path):
    """No key comes from this machine's own profiles or roles."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    files = dict.fromkeys(["AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"], str(tmp_path / "profiles"))
    for name, value in (KEYS | files | {"NO_PROXY": "127.0.0.1", "AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    return [f"s3://team/{uuid.uuid4().hex}", "--endpoint", endpoint]


@pytest.fixture(params=["directory", pytest.param("bucket", marks=pytest.mark.slow)])
def shared(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "bucket" else [tmp_path / "shared"]


@pytest.fixture
def one(tmp_path):
    return Tool(tmp_path / "one")


@pytest.fixture
def other(tmp_path):
    return Tool(tmp_path / "other")


def test_two_stores_become_the_same(one, other, shared, tmp_path):
    add_run(one.store, "é+1", [outcome("a", speedup=1.5)])
    write(one.store.folder("é+1"), {"logs/1.log": "text"})
    other("import", write(tmp_path / NIGHT, NIGHT_FILES))
    for action in ("push", "pull"):
        for tool in (one, other):
            tool("store", action, *shared)
    assert one.records() == other.records() and len(one.records()) == 6
    assert snapshot(one.path / "originals") == snapshot(other.path / "originals")
    assert (other.store.folder("é+1") / "logs/1.log").read_text() == "text"
    assert all(
        "up to date" in tool("store", action, *shared).stdout for tool in (one, other) for action in ("push", "pull")
    )


def test_shards_merge_and_a_stale_copy_never_shortens_a_journal(one, other, shared):
    a, b, c = (outcome(name) for name in "abc")
    plan_run(one.store, "run", [a.cell, b.cell, c.cell])
    with one.store.journal("run") as journal:
        journal.append(a)
        one("store", "push", *shared)
        other("store", "pull", *shared)
        journal.append(b)
    with other.store.journal("run") as journal:
        journal.append(c)
    for action in ("push", "pull"):
        for tool in (one, other):
            tool("store", action, *shared)
    assert one.store.read().outcomes == other.store.read().outcomes == [a, b, c]


def test_two_runs_of_one_name_are_never_mixed(one, other, shared, tmp_path):
    add_run(one.store, "run", [outcome("a")])
    add_run(other.store, "run", [outcome("a", "crash")], cpu="another")
    add_run(other.store, "second", [outcome("b")])
    one("store", "push", *shared)
    assert "same name: run." in other("store", "push", *shared, code=2).stderr
    third = Tool(tmp_path / "third")
    third("store", "pull", *shared)
    assert third.statuses() == {"a": "pass", "b": "pass"}
    assert len(list(third.store.folder("run").glob("journal-*"))) == 1


def test_pruned_logs_do_not_come_back_and_links_do_not_leave(one, other, shared, tmp_path):
    add_run(one.store, "run", [outcome("a")])
    write(one.store.folder("run"), {"logs/1.log": "text"})
    (one.store.folder("run") / "logs/link").symlink_to(write(tmp_path, {"private": "secret"}) / "private")
    one("store", "push", *shared)
    other("store", "pull", *shared, "--no-logs")
    assert other.statuses() == {"a": "pass"} and not list(other.path.glob("runs/*/logs/*"))
    other("store", "pull", *shared)
    assert [path.name for path in other.path.glob("runs/*/logs/*")] == ["1.log"]
    other("store", "prune", "--older-than", "0")
    assert "up to date" in other("store", "pull", *shared).stdout


def test_nothing_to_pull_and_a_dry_run(one, other, shared):
    add_run(one.store, "run", [outcome("a")])
    assert "Would copy 2 files" in one("store", "push", *shared, "--dry-run").stdout
    assert "there is no store" in other("store", "pull", *shared, code=2).stderr
    assert not other.path.exists()


def test_a_newer_shared_store_is_left_alone(one, tmp_path):
    add_run(one.store, "run", [outcome("a")])
    newer = write(tmp_path / "newer", {"store.json": '{"format": 2}'})
    for action in ("push", "pull"):
        assert "Upgrade" in one("store", action, newer, code=2).stderr
    assert len(snapshot(newer)) == 1


@pytest.mark.slow
def test_wrong_or_absent_keys_are_named_and_never_shown(one, bucket, monkeypatch):
    add_run(one.store, "run", [outcome("a")])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    printed = one("store", "push", *bucket, code=2).output
    assert "SignatureDoesNotMatch" in printed and "a-wrong-secret" not in printed
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "Set AWS_SECRET_ACCESS_KEY" in one("store", "push", *bucket, code=2).stderr


@pytest.mark.slow
def test_without_keys_in_variables_a_profile_has_them(one, other, bucket, monkeypatch, tmp_path):
    add_run(one.store, "run", [outcome("a")])
    # As a workflow passes on secrets that nobody has set.
    for name in KEYS:
        monkeypatch.setenv(name, "")
    assert "no profile or role" in one("store", "push", *bucket, code=2).stderr
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert "(team) could not be found" in one("store", "push", *bucket, code=2).stderr
    write(tmp_path, {"profiles": "[team]\n" + "".join(f"{name.lower()} = {key}\n" for name, key in KEYS.items())})
    one("store", "push", *bucket)
    other("store", "pull", *bucket)
    assert other.statuses() == {"a": "pass"}


@pytest.mark.parametrize(
    ("row", "options", "code"), [("cpu,b,4,3.0", [], 0), ("cpu,a,4,3.0", [], 2), ("cpu,b,4,3.0", ["--commit", "b"], 2)]
)
def test_imports_of_one_name_join_only_as_shards(one, other, shared, tmp_path, row, options, code):
    write(tmp_path, {"1.csv": "dev,name,batch_size,speedup\ncpu,a,4,1.0\n"})
    write(tmp_path, {"2.csv": f"dev,name,batch_size,speedup\n{row}\n"})
    one("import", tmp_path / "1.csv", "--name", "results", "--commit", "a")
    other("import", tmp_path / "2.csv", "--name", "results", *options)
    one("store", "push", *shared)
    other("store", "push", *shared, "--dry-run", code=code)
    other("store", "push", *shared, code=code)
    one("store", "pull", *shared)
    assert [each["metrics"]["speedup"] for each in one.records()] == ([1] if code else [1, 3])


def test_a_log_that_was_copied_half_written_is_completed(one, other, shared):
    add_run(one.store, "run", [outcome("a")])
    for text in ("start", "start and end"):
        write(one.store.folder("run"), {"logs/1.log": text})
        one("store", "push", *shared)
        other("store", "pull", *shared)
    assert (other.store.folder("run") / "logs/1.log").read_text() == "start and end"


def sync(shared, *tools):
    for tool in tools:
        tool.store.prepare()
    for action in ("push", "pull"):
        for tool in tools:
            tool("store", action, *shared)


def test_a_removal_spreads_and_frees_the_name(one, other, shared, tmp_path):
    for name in ("bad", "good"):
        add_run(one.store, name, [outcome("a"), outcome("b", "missing")])
        write(one.store.folder(name), {"logs/1.log": "text"})
    sync(shared, one, other)
    with other.store.journal("bad") as journal:
        journal.append(outcome("b"))
        assert "being measured" in other("store", "remove", "bad", code=2).stderr
    assert "Did you mean 'good'" in one("store", "remove", "bad", "god", code=2).stderr
    assert "Would remove bad" in one("store", "remove", "bad", "--dry-run").stdout and one.store.has("bad")
    one("store", "remove", "bad")
    other("store", "push", *shared)
    one("store", "pull", *shared)
    assert one.store.names() == ["good"]
    add_run(one.store, "bad", [outcome("again")], started="2025-02-02T07:00:00")
    assert "Would delete 4 files" in one("store", "push", *shared, "--dry-run").stdout
    assert "Deleted 4 files" in one("store", "push", *shared).stdout
    sync(shared, other, one)
    (third := Tool(tmp_path / "third"))("store", "pull", *shared)
    for tool in (one, other, third):
        assert tool.statuses() == {"a": "pass", "b": "missing", "again": "pass"}
        assert [path.parts[-3] for path in tool.path.glob("runs/*/logs/*")] == ["good"]


def test_removing_one_of_two_runs_of_a_name_leaves_the_other(one, other, shared):
    add_run(one.store, "run", [outcome("theirs")])
    add_run(other.store, "run", [outcome("mine")], cpu="another")
    one("store", "push", *shared)
    other("store", "remove", "run")
    sync(shared, other, one)
    assert one.statuses() == other.statuses() == {"theirs": "pass"}


def test_a_removed_import_can_be_imported_again(one, other, shared, tmp_path):
    one("import", night := write(tmp_path / NIGHT, NIGHT_FILES))
    sync(shared, one, other)
    one("store", "remove", NIGHT)
    sync(shared, other, one)
    assert one.store.names() == other.store.names() == []
    one("import", night)
    sync(shared, one, other)
    assert len(other.records()) == len(one.records()) == 5


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "overgrown": lambda content: b"x" * (2 * len(content)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["store.json", "*/ours/plan.json", "*/*/journal-*", "*/*/import-*", "decisions/*"])
def test_a_whole_copy_mends_a_damaged_one_and_never_the_other_way(one, other, tmp_path, pattern, damage):
    add_run(one.store, "ours", [outcome(name) for name in "abc"])
    one("import", write(tmp_path / NIGHT, NIGHT_FILES))
    one.store.decide(Decision(PINNED, "", "ours"))
    one("store", "push", other.path)
    (path,) = other.path.glob(pattern)
    whole, own = path.read_bytes(), snapshot(one.path)
    for tool, command in ((one, ("push", other.path)), (other, ("pull", one.path))):
        path.write_bytes(DAMAGE[damage](whole))
        one("store", "pull", other.path, "--verify")
        assert snapshot(one.path) == own
        tool("store", *command, *(["--verify"] if damage == "zeroed" else []))
        assert path.read_bytes() == whole


@pytest.mark.parametrize("pattern", ["*/ours/plan.json", "*/*/import-*", "decisions/*"])
def test_damage_that_leaves_valid_json_is_mended_too(one, other, tmp_path, pattern):
    add_run(one.store, "ours", [outcome("a")])
    one("import", write(tmp_path / NIGHT, NIGHT_FILES))
    one.store.decide(Decision(PINNED, "", "ours"))
    one("store", "push", other.path)
    (path,) = other.path.glob(pattern)
    path.write_bytes((whole := path.read_bytes()).replace(b'"format"', b'"fo"'))
    one("store", "push", other.path)
    assert path.read_bytes() == whole


def test_a_damaged_plan_is_not_mended_with_another_runs(one, other):
    add_run(one.store, "run", [outcome("a")])
    add_run(other.store, "run", [outcome("a", "crash")])
    (plan := other.store.folder("run") / "plan.json").write_text("")
    assert "same name" in one("store", "push", other.path, code=2).stderr
    assert plan.read_text() == ""


def test_a_damaged_decision_stops_nothing_and_can_be_removed(one, other, shared, caplog):
    (nights := Nights(one.path)).add(12)
    nights.add(2, {"default": 3})
    one("findings", "accept", nights.open()[0].id, "--note", "fair")
    write(one.path, {"decisions/1-ab.json": ""})
    assert json.loads(one("findings", "--format", "json").stdout)[0]["state"] == "accepted"
    one("report")
    one("check", "--base", "night013")
    assert caplog.text.count("1-ab.json is damaged") == 1
    one("store", "push", *shared)
    other("store", "pull", *shared)
    other("store", "remove", other.path / "decisions/1-ab.json")
    sync(shared, other, one)
    assert len(one.store.decision_files()) == len(other.store.decision_files()) == 1


@pytest.mark.parametrize("pattern", ["decisions/*", "*/ours/plan.json", "*/*/import-*"])
def test_removing_a_damaged_copy_spares_a_whole_one_which_mends_the_others(one, other, tmp_path, pattern):
    add_run(one.store, "ours", [outcome("a")])
    one("import", write(tmp_path / NIGHT, NIGHT_FILES))
    one.store.decide(Decision(PINNED, "", "ours"))
    one("store", "push", hub := tmp_path / "hub")
    (path,) = hub.glob(pattern)
    whole = path.read_bytes()
    path.write_text("")
    other("store", "pull", hub)
    name = path.name if pattern.startswith("decisions") else path.parent.name
    assert "Only damaged copies" in other("store", "remove", name).stdout
    other("store", "push", hub)
    assert not path.exists()
    one("store", "pull", hub)
    sync([hub], one, other)
    assert {(store / path.relative_to(hub)).read_bytes() for store in (one.path, hub, other.path)} == {whole}
    assert one.records() == other.records() and len(one.records()) == 6
    other("store", "remove", name)
    sync([hub], other, one)
    assert not list(one.path.glob(pattern))


def test_a_removal_takes_the_imports_that_others_added(one, other, shared, tmp_path):
    for tool, name in ((one, "a"), (other, "b")):
        write(tmp_path, {"part.csv": f"dev,name,batch_size,speedup\ncpu,{name},4,1.0\n"})
        tool("import", tmp_path / "part.csv", "--name", "night")
        tool("store", "push", *shared)
    other("store", "pull", *shared)
    one("store", "remove", "night")
    sync(shared, one, other)
    assert one.store.names() == other.store.names() == []


@pytest.mark.parametrize("is_whole_there", [False, True])
def test_the_removal_of_an_emptied_plan_spreads_or_says_why_not(one, other, is_whole_there):
    plan_run(one.store, "run", [outcome("a").cell])
    one("store", "push", other.path)
    for tool in (one,) if is_whole_there else (one, other):
        write(tool.store.folder("run"), {"plan.json": ""})
    one("store", "remove", "run")
    assert ("keeps run" if is_whole_there else "Deleted 1 file") in one("store", "push", other.path).stdout
    assert other.store.has("run") == is_whole_there

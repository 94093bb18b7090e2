"""Secrets are planted in every form that text takes on its way to a file or a request."""

import base64
import html
import json
import os
import pprint
import random
import re
import shlex
import string
import textwrap
import time
from urllib.parse import quote, quote_plus

import pytest
from conftest import WORKLOADS
from history_files import Tool, add_run, outcome, snapshot, write
from nights import Nights

from speedtrap import Status
from speedtrap.core.cell import Accuracy, Cell
from speedtrap.core.config import Config
from speedtrap.core.run import Plan, Run
from speedtrap.core.secrets import is_secret, without_secrets
from speedtrap.envs.commands import execute
from speedtrap.report.render import document as doc
from speedtrap.report.render.markdown import to_markdown

ENCODINGS = [
    str,
    repr,
    ascii,
    json.dumps,
    lambda text: json.dumps(text, ensure_ascii=False),
    lambda text: repr(text.encode()),
    lambda text: repr(json.dumps(repr(text))),
    lambda text: json.dumps(json.dumps(text)),
    lambda text: json.dumps(shlex.quote(text)),
    lambda text: " ".join(text.split()),
    lambda text: textwrap.indent(text, "[rank0]: "),
    lambda text: pprint.pformat(text, width=20),
    lambda text: "".join(text.splitlines()[1:2]),
    lambda text: base64.b64encode(f"{'user:'[: len(text) % 3]}{text}".encode()).decode(),
    lambda text: base64.encodebytes(f"{'x' * (20 + len(text) % 37)}{text}".encode()).decode(),
    lambda text: repr(base64.encodebytes(f"{'x' * 50}{text}".encode())),
    html.escape,
    shlex.quote,
    quote,
    quote_plus,
]


def draw_secrets(draw):
    def word(length):
        return "".join(draw.choices(string.ascii_letters + string.digits, k=length))

    def with_marks(marks):
        return "".join(word(8) + "".join(draw.choices(marks, k=draw.randint(1, 3))) for _ in range(4))

    lines = [base64.b64encode(draw.randbytes(48)).decode() for _ in range(6)]
    return {
        "DEPLOY_PRIVATE_KEY": "\n".join(["-----BEGIN PRIVATE KEY-----", *lines, "-----END PRIVATE KEY-----\n"]),
        "DB_PASSWORD": with_marks("\\'\""),
        "SMTP_PASS": with_marks(string.punctuation + " \t"),
        "VAULT_PASSPHRASE": with_marks("é密🔑 "),
        "GH_PAT": word(40),
        "RELEASE_BOT": f"ghp_{word(36)}",
    }


def traces(secrets, text):
    """Told without the scrubber's own means: any six letters and digits in a row, as they are or in base64."""
    values = [re.sub(r"-----.*-----", "", value) for value in secrets.values()]
    forms = [base64.b64encode(bytes(shift) + value.encode()).decode()[4:-8] for value in values for shift in range(3)]
    pieces = {piece for value in values for piece in re.findall(r"(?=([A-Za-z0-9]{6}))", value)}
    return sorted(piece for piece in pieces | {form[8:28] for form in forms} if piece in text)


def plant(monkeypatch, seed):
    for name, value in (secrets := draw_secrets(draw := random.Random(seed))).items():
        monkeypatch.setenv(name, value)
    return secrets, draw


def test_no_encoding_hides_a_secret(monkeypatch):
    for seed in range(25):
        secrets, _ = plant(monkeypatch, seed)
        text = " and then ".join(encode(value) for value in secrets.values() for encode in ENCODINGS)
        assert traces(secrets, text)
        assert traces(secrets, scrubbed := without_secrets(text)) == [], seed
        assert scrubbed.count(" and then ") == text.count(" and then ")


@pytest.mark.parametrize("seed", [1, 2])
def test_no_file_or_request_that_we_write_has_a_secret_of_an_older_store(tmp_path, monkeypatch, github, seed):
    secrets = draw_secrets(draw := random.Random(seed))
    for name, value in (github.env | {"GITHUB_STEP_SUMMARY": str(tmp_path / "out/summary.md")}).items():
        monkeypatch.setenv(name, value)
    reasons = [f"RuntimeError: at {encode(value)} again" for value in secrets.values() for encode in ENCODINGS]
    draw.shuffle(reasons)
    failures = {f"m{number}": (Status.CRASH, reason) for number, reason in enumerate(reasons)}
    (nights := Nights(tmp_path / "store", failures, ["default"])).add(3)
    nights.add(1, failures)
    tool, out, finding = Tool(nights.store.path), tmp_path / "out", nights.open()[0].id
    plant(monkeypatch, seed)
    commands = [
        ("report", "--out", out / "report.md", "--comment", 7, "--job-summary"),
        ("findings", "file", finding),
        ("findings", "accept", finding, "--note", " ".join(reasons)),
        ("dashboard", "--out", out / "site"),
        ("dashboard", "--out", out / "private-site", "--logs"),
        *(("report", "--format", form) for form in ("markdown", "json")),
        *((*words, "--format", form) for words in (["findings"], ["show", "latest"]) for form in ("text", "json")),
        ("show", "latest", "m0"),
        *(("export", "--format", form) for form in ("jsonl", "csv", "v3")),
        ("export", "--format", "runner", "--out", out / "archive"),
    ]
    written = {f"{number} {command[0]}": tool(*command).output for number, command in enumerate(commands)}
    written |= {str(path): content.decode() for path, content in snapshot(out).items()}
    written |= {str(path): content.decode() for path, content in snapshot(tool.path / "decisions").items()}
    written |= {"comments": json.dumps(github.comments), "issues": json.dumps(github.issues)}
    assert "RuntimeError: at" in written["comments"] and "RuntimeError: at" in written["issues"]
    assert {place: found for place, text in written.items() if (found := traces(secrets, text))} == {}


@pytest.mark.compiles
def test_a_workload_cannot_put_a_secret_in_the_store(cli):
    secrets = draw_secrets(random.Random(3))
    variables = secrets | {"LEAKED": " ".join(secrets), "HIP_VISIBLE_DEVICES": "0,1"}
    variables["TORCHINDUCTOR_FLAGS"] = f"-DLOGIN={secrets['GH_PAT']}"
    outcomes = cli.measure(WORKLOADS / "leaky.py", "--config", "eager", code=1, env=variables)
    assert "cannot log in with {'DEPLOY_PRIVATE_KEY': '[DEPLOY_PRIVATE_KEY]" in outcomes["raises", "eager"]["reason"]
    assert outcomes["explains", "eager"]["evidence"]["tolerance"].endswith("'[RELEASE_BOT]'}, and GPUs -1")
    assert "[GH_PAT]" in outcomes["names_its_output", "eager"]["accuracy"]["tensor"]
    assert traces(secrets, b"".join(snapshot(cli.store).values()).decode(errors="replace")) == []


def test_a_secret_is_not_cut_in_two_before_it_is_looked_for(monkeypatch, tmp_path):
    secrets, _ = plant(monkeypatch, 4)
    long = "x " * 490 + secrets["GH_PAT"]
    assert traces(secrets, to_markdown([doc.Paragraph(long), doc.Table(["a"], [[doc.Mono(long)]])])) == []
    command = ["sh", "-c", 'printf "%65520s%s%300000s%s%65520s" . "$GH_PAT" . "$GH_PAT" .']
    output = execute(command, tmp_path, os.environ, tmp_path / "log", 60).output
    assert "cut" in output and traces(secrets, output) == []


@pytest.mark.parametrize("name", ["BUILDKITE_STEP_KEY", "DB_PASSWORD"])
def test_names_stay_whole_when_a_secret_is_spelled_like_one(tmp_path, monkeypatch, github, name):
    for variable, value in (github.env | {name: "cudagraphs"}).items():
        monkeypatch.setenv(variable, value)
    (nights := Nights(tmp_path)).add(12)
    nights.add(1, {"cudagraphs": 3})
    tool = Tool(tmp_path)
    tool("report", "--comment", 7)
    nights.add(1, {"cudagraphs": 3})
    tool("findings", "accept", nights.open()[0].id, "--note", "fair")
    tool("report", "--comment", 7)
    (finding,) = json.loads(tool("findings", "--format", "json").stdout)
    assert (finding["state"], finding["configs"], len(github.comments[7])) == ("accepted", ["cudagraphs"], 1)
    assert {cell.config for decision in tool.store.decisions() for cell in decision.cells} == {"cudagraphs"}
    assert ("cudagraphs" in finding["title"]) == (name == "BUILDKITE_STEP_KEY")


@pytest.mark.parametrize("name", ["PATH", "PWD", "OLDPWD", "TOKENIZERS_PARALLELISM", "SSH_AUTH_SOCK", "CACHE_KEY"])
def test_everyday_variables_are_no_secrets(name):
    assert not is_secret(name, "/some/long/value")


@pytest.mark.parametrize("name", ["ACME_DISABLE_PASS", "TORCHINDUCTOR_POST_GRAD_PASS"])
def test_a_compilers_pass_is_no_password(name):
    assert not is_secret(name, "pattern_matcher")


def test_a_stored_config_opens_whatever_counts_as_a_secret_now(tmp_path):
    tool, cell = Tool(tmp_path / "store"), Cell("smoke", "gpt", "mine", "inference", "float32", "cpu")
    configs = {"mine": Config("mine", environment={"A": "b" * 9})}
    tool.store.create(Run("old", "2025-01-01", Plan([cell], configs=configs)))
    plan = tool.store.folder("old") / "plan.json"
    plan.write_text(plan.read_text().replace('"A"', '"ACME_LOWERING_PASS"'))
    assert tool.store.names() == ["old"]
    assert tool.store.read("old").plan.configs["mine"].environment == {"ACME_LOWERING_PASS": "b" * 9}


def test_the_password_of_an_address_is_a_secret_by_itself(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://ci:pass%40word99@example.org/simple")
    assert without_secrets("pass@word99 at https://a:b@example.org") == "[PIP_INDEX_URL] at https://example.org"


def test_a_hostile_log_is_searched_quickly(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "\\'\\ \\\" \t  'password")
    start = time.process_time()
    for text in ("\\" * 20_000, "\\'\\" + " " * 20_000, "\\'\\" + "\\n " * 5_000):
        assert without_secrets(f"{text}, password") == f"{text}, password"
    assert time.process_time() - start < 10


def test_no_field_of_an_outcome_keeps_a_secret(tmp_path, monkeypatch):
    token, tool = draw_secrets(random.Random(5))["GH_PAT"].lower(), Tool(tmp_path / "store")
    leaky = outcome("a", **{token: 1.0})
    leaky.accuracy, leaky.samples, leaky.intervals = Accuracy(token, 0.5, token), {token: [1.0]}, {token: (1.0, 1.0)}
    leaky.evidence, leaky.not_measured, leaky.graph_break_reasons = {token: token}, {token: token}, {token: 1}
    add_run(tool.store, "measured", [leaky])
    tool("import", write(tmp_path, {"a.csv": f"dev,name,batch_size,accuracy\ncpu,a,4,failed {token}\n"}) / "a.csv")
    runs = tool.store.names()
    assert [token in repr(tool.store.read(name)) for name in runs] == [True, True]
    monkeypatch.setenv("GH_PAT", token)
    assert [token in repr(tool.store.read(name)) for name in runs] == [False, False]


@pytest.mark.parametrize("escape", [r"\a", r"\n", r"\\", r"\0101", r"\x41", r"\e", r"\c", r"\t\b", "\\_"])
def test_a_shell_that_interprets_a_backslash_does_not_give_a_secret_away(monkeypatch, tmp_path, escape):
    monkeypatch.setenv("DB_PASSWORD", password := f"Front123{escape}q'\"_*Back4567")
    script = 'echo $DB_PASSWORD; printf "%b\\n" "$DB_PASSWORD"; printenv DB_PASSWORD | { read x; echo "$x"; }'
    for shell in ("sh", "bash"):
        output = execute([shell, "-c", script], tmp_path, os.environ, tmp_path / "log", 60).output
        assert output.split() and set(output.replace("][", "] [").split()) == {"[DB_PASSWORD]"}, password


def test_a_token_in_the_users_place_of_an_address_is_a_secret_and_a_name_is_not(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://0123456789abcdefXYZ@example.org/simple")
    monkeypatch.setenv("GIT_URL", "https://johnsmith@example.org/repo")
    assert without_secrets("0123456789abcdefXYZ in /home/johnsmith") == "[PIP_INDEX_URL] in /home/johnsmith"
    for escape in (quote, quote_plus):
        assert without_secrets(escape("https://short@example.org/a@b")) == escape("https://example.org/a@b")

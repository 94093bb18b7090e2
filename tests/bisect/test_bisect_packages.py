"""Environments from an index on loopback, and bisection of releases, nightlies and the commits between them."""

import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from indexes import serving, use_only, wheel
from repositories import Repo, bisect, git, linear, snapshot
from uv import find_uv_bin

from speedtrap.envs.indexes import Indexes
from speedtrap.envs.venvs import Environments, InstallError

pytestmark = pytest.mark.slow


@pytest.fixture
def index(tmp_path, monkeypatch):
    with serving(tmp_path / "index") as url:
        use_only(monkeypatch, tmp_path, PIP_INDEX_URL=url)
        yield tmp_path / "index"


def test_patch_releases_are_searched_and_candidates_and_broken_ones_are_not_blamed(cli, index):
    for version, figure in {
        "1.0": 10,
        "1.1": 10,
        "1.9": 10,
        "1.10": 10,
        "1.10.1rc1": 20,
        "1.10.1": 20,
        "2.0": 20,
    }.items():
        requires = ["absent"] if version == "1.9" else []
        wheel(index, "demo", version, {"demo.py": f"import helper; print({figure}, 'ms')"}, requires)
    wheel(index, "helper", "1")
    options = ["--package", "demo", "--with", "helper", "--bad", "2"]
    result = bisect(cli, *options, "--good", "1.0.0", "--", "python", "-c", "import demo")
    assert (result["verdict"], result["culprits"]) == ("found", ["1.10.1"])
    refusal = bisect(cli, *options, "--good", "1.2", "--", "true", code=2)
    assert (refusal["builds"], refusal["message"][:29]) == (0, "unknown version of demo '1.2'")


def test_a_program_of_another_environment_is_not_taken_for_no_change(cli, index):
    for version in "12":
        wheel(index, "demo", version)
    (tool := cli.folder / "tool").write_text(f"#!{sys.executable} -S")
    tool.chmod(0o755)
    options = ["--package", "demo", "--good", "1", "--bad", "2", "--"]
    result = bisect(cli, *options, tool, code=2)
    assert result["verdict"] == "inconclusive"
    assert f"the command ran in {sys.executable}" in result["message"]
    assert bisect(cli, *options, "python", "-S", tool)["verdict"] == "no_change"


def test_other_packages_are_held_fixed_where_they_can_be(index):
    for version in "123":
        wheel(index, "helper", version)
    for version, wanted in {"1": "helper<2", "2": "helper", "3": "helper>2"}.items():
        wheel(index, "demo", version, requires=[wanted])
    environments = Environments()
    first = environments.resolve(["demo==1"]).packages
    held = [environments.resolve([f"demo=={version}"], like=first).packages["helper"] for version in "123"]
    assert held == ["1", "1", "3"]


def test_torch_gets_its_own_torchvision_and_a_cpu_wheel_for_cpu_work(index):
    for name in ("numpy", "setuptools"):
        wheel(index, name, "1")
    for version in ("2.6.0", "2.7.0", "2.7.0+cpu", "2.7.0+cu128", "2.8.0"):
        wheel(index, "torch", version)
    for version, requires in {"0.2.0": [], "0.21.0": ["torch==2.6.0"], "0.22.0": ["torch==2.7.0"]}.items():
        wheel(index, "torchvision", version, requires=requires)

    def chosen(version, cpu):
        packages = Environments().resolve([f"torch=={version}", "torchvision"], cpu=cpu).packages
        return packages["torch"], packages["torchvision"], "numpy" in packages

    assert chosen("2.6.0", cpu=True) == ("2.6.0", "0.21.0", True)
    assert chosen("2.7.0", cpu=True) == ("2.7.0+cpu", "0.22.0", True)
    assert chosen("2.7.0", cpu=False) == ("2.7.0+cu128", "0.22.0", True)
    with pytest.raises(InstallError, match="torchvision"):
        chosen("2.8.0", cpu=True)


def test_the_cache_keeps_under_its_limit_and_spares_what_is_in_use(index, monkeypatch):
    monkeypatch.setenv("SPEEDTRAP_CACHE_GB", "0.0025")
    for version in "1234":
        wheel(index, "demo", version, {"demo.py": f"#{version * 1_000_000}"})
    environments = Environments()

    def make(version):
        with environments.use(environments.resolve([f"demo=={version}"])) as made:
            assert subprocess.run([made.python.path, "-c", "import demo"]).returncode == 0
            return made.folder

    with ThreadPoolExecutor() as pool:
        (oldest,) = set(pool.map(make, "111"))
    with environments.use(environments.resolve(["demo==1"])):
        folders = [oldest, *map(make, "234")]
    assert [folder.exists() for folder in folders] == [True, False, False, True]
    files = {
        path.stat().st_ino: path.stat().st_size for path in environments.folder.rglob("*") if not path.is_symlink()
    }
    assert sum(size >= 1_000_000 for size in files.values()) == 2


def test_uvs_configuration_comes_before_pips(tmp_path, monkeypatch):
    use_only(monkeypatch, tmp_path, PIP_CONFIG_FILE=str(tmp_path / "pip.conf"))
    (tmp_path / "pip.conf").write_text(f"[global]\nno-index = true\nfind-links =\n  {tmp_path}/pips/demo\n  /absent\n")
    wheel(tmp_path / "pips", "demo", "1")
    wheel(tmp_path / "uvs", "demo", "2")
    assert Environments().resolve(["demo"]).packages == {"demo": "1"}
    with serving(tmp_path / "uvs") as url, serving(tmp_path / "pips") as first:
        (tmp_path / "uv.toml").write_text(f'[[index]]\nurl = "{url}"\ndefault = true\n')
        monkeypatch.delenv("UV_NO_CONFIG")
        monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
        assert [*map(str, Indexes.configured().versions("Demo"))] == ["2"]
        assert Environments().resolve(["demo"]).packages == {"demo": "2"}
        monkeypatch.setenv("UV_INDEX", first)
        assert [*map(str, Indexes.configured().versions("demo"))] == ["1"]
        assert Environments().resolve(["demo"]).packages == {"demo": "1"}


def test_a_file_that_pip_is_pointed_at_replaces_the_users_own(tmp_path, monkeypatch):
    use_only(monkeypatch, tmp_path, PIP_CONFIG_FILE=str(tmp_path / "chosen"), XDG_CONFIG_HOME=str(tmp_path))
    (tmp_path / "pip").mkdir()
    (tmp_path / "pip/pip.conf").write_text("[global]\nextra-index-url = https://example.invalid")
    assert "https://example.invalid" in Indexes.configured().extra
    (tmp_path / "chosen").touch()
    assert "https://example.invalid" not in Indexes.configured().extra


@pytest.mark.parametrize("option", ["--extra-index-url {url}", "--find-links {url}/demo/"])
def test_a_requirements_file_is_installed_from_where_it_says(index, tmp_path, option):
    wheel(tmp_path / "private", "demo", "1")
    environments = Environments()
    with serving(tmp_path / "private") as url:
        (tmp_path / "pins.txt").write_text(f"{option.format(url=url)}\ndemo")
        with environments.use(environments.resolve([f"-r {tmp_path}/pins.txt"])) as made:
            assert list(made.folder.glob("lib/*/site-packages/demo.py"))


def test_a_projects_override_does_not_make_all_versions_the_same_one(cli, index, monkeypatch):
    for version in "12":
        wheel(index, "demo", version)
    (cli.folder / "overrides").write_text("demo==1")
    monkeypatch.setenv("UV_OVERRIDE", str(cli.folder / "overrides"))
    result = bisect(cli, "--package", "demo", "--good", "1", "--bad", "2", "--", "true", code=2)
    assert "uv chose demo 1 in place of demo==2" in result["message"]


def test_a_higher_version_elsewhere_does_not_replace_a_nightlys_own_dependency(index, tmp_path):
    wheel(tmp_path / "nightlies", "demo", "1.dev1", requires=["helper"])
    wheel(tmp_path / "nightlies", "helper", "1")
    wheel(index, "helper", "99")
    with serving(tmp_path / "nightlies") as url:
        environments = Environments(indexes=Indexes.configured().adding(url))
        assert environments.resolve(["demo==1.dev1"]).packages["helper"] == "1"


def test_uv_in_a_build_installs_nothing_in_the_users_environment(cli, index):
    wheel(cli.folder, "demo", "1")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", own := cli.folder / "own"], check=True)
    commits, before = linear(cli.folder / "repo", ["python -c 'import demo'", "false"]), snapshot(own)
    build = f"{find_uv_bin()} pip install --no-index --find-links {cli.folder}/demo demo"
    options = ["--repo", "repo", "--good", commits[0], "--bad", "main", "--build", build]
    variables = {"UV_PYTHON": f"{own}/bin/python", "PATH": f"{own}/bin:{os.environ['PATH']}"}
    assert bisect(cli, *options, "--", "sh", "run", env=variables)["culprits"] == [commits[1]]
    assert snapshot(own) == before


EXTENSION = """#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_core"};
PyMODINIT_FUNC PyInit__core(void) { printf("%d ms\\n", COST); return PyModule_Create(&module); }"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
BACKEND = f"""import pathlib, subprocess, sys
sys.path.append({str(Path(__file__).parents[1] / "support")!r})
from indexes import wheel

def build_wheel(folder, config_settings=None, metadata_directory=None, version="0+source"):
    subprocess.run(["gcc", "-shared", "-fPIC", "-I{sysconfig.get_path("include")}", "core.c", "-o_core.so"], check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    files = {{"demo/_core.so": open("_core.so", "rb").read(), "demo/version.py": f"git_version = {{commit!r}}"}}
    wheel(pathlib.Path("out"), "demo", version, files)
    (made,) = pathlib.Path("out/demo").iterdir()
    return made.replace(pathlib.Path(folder, made.name)).name
"""


def publish(repo, revision, version, index):
    (index / "demo").mkdir(parents=True, exist_ok=True)
    git(repo, "checkout", "--quiet", revision)
    build = f"import backend; backend.build_wheel({str(index / 'demo')!r}, version={version!r})"
    subprocess.run([sys.executable, "-c", build], cwd=repo, check=True)


@pytest.mark.parametrize("source", ["folder", "address"])
def test_a_release_is_narrowed_to_a_nightly_and_then_to_a_commit_of_main(cli, index, source):
    history, folder = Repo(cli.folder / "repo"), cli.folder / "repo"
    for number in range(13):
        code = EXTENSION.replace("COST", "15" if number >= 6 else "10") + f"\n// {number}"
        history.commit({"core.c": code, "pyproject.toml": PROJECT, "backend.py": BACKEND})
    commits, nightly = history.write(), []
    # As PyTorch's are: a nightly's parent is the last nightly, and its tree is that of a commit on main.
    for day, commit in enumerate(commits[1::3], 1):
        subject = f"2030-01-0{day} nightly release ({commit})"
        nightly = ["-p", git(folder, "commit-tree", f"{commit}^{{tree}}", *nightly, "-m", subject)]
        git(folder, "branch", "--force", "nightly", nightly[1])
        publish(folder, nightly[1], f"1.1.dev2030010{day}", cli.folder / "nightlies")
    publish(folder, commits[0], "1.0", index)
    publish(folder, commits[-1], "1.1", index)
    git(folder, "checkout", "--quiet", "main")
    before, place = snapshot(folder), folder if source == "folder" else folder.as_uri()
    with serving(cli.folder / "nightlies") as nightlies:
        options = ["--package", "demo", "--good", "1.0", "--bad", "1.1", "--nightlies", nightlies, "--source", place]
        result = bisect(cli, *options, "--", "python", "-c", "import demo._core")
    assert (result["verdict"], result["culprits"]) == ("found", [commits[6]])
    assert result["changes"][0]["within"] == ["1.1", "1.1.dev20300103"]
    assert {each["revision"] for each in result["tried"]} & set(commits) == set(commits[4:8])
    assert snapshot(folder) == before


@pytest.mark.skipif(not os.environ.get("SPEEDTRAP_TEST_RECIPE"), reason="installs build tools from the real index")
def test_the_pytorch_recipe_on_a_stand_in(cli):
    def project(name, code):
        return {
            "setup.py": f"import setuptools; setuptools.setup(name={name!r}, py_modules=[{name!r}])",
            f"{name}.py": code,
        }

    vision, torch = Repo(cli.folder / "vision"), Repo(cli.folder / "pytorch")
    vision.commit(project("torchvision", "import torch"))
    pin = {".github/ci_commit_pins/vision.txt": vision.write()[0], "requirements.txt": "packaging"}
    for figure in (10, 15, 15):
        torch.commit(project("torch", f"print({figure})") | pin)
    commits, variables = torch.write(), {"TORCHVISION_REPOSITORY": vision.folder.as_uri()}
    options = [
        "--repo",
        "pytorch",
        "--recipe",
        "pytorch",
        "--with",
        "torchvision",
        "--good",
        commits[0],
        "--bad",
        "main",
    ]
    result = bisect(cli, *options, "--", "python", "-Ic", "import torchvision", env=variables)
    assert (result["verdict"], result["culprits"]) == ("found", [commits[1]])

"""Bisection of releases, nightlies and the commits between them, from an index on loopback."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from indexes import serving, wheel
from repositories import Repo, bisect, git, invoke, linear, snapshot
from uv import find_uv_bin

pytestmark = pytest.mark.slow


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


def test_a_copy_of_the_package_in_the_working_folder_is_not_taken_for_no_change(cli, index):
    for version in "12":
        wheel(index, "demo", version, {"demo/__init__.py": f"print({version})"})
    (cli.folder / "demo").mkdir()
    (cli.folder / "demo/__init__.py").write_text("print(2)")
    result = bisect(cli, "--package", "demo", "--good", "1", "--bad", "2", "--", "python", "-Bc", "import demo", code=2)
    assert "in place of the versions under test" in result["message"]


def test_a_projects_override_does_not_make_all_versions_the_same_one(cli, index, monkeypatch):
    for version in "12":
        wheel(index, "demo", version)
    (cli.folder / "overrides").write_text("demo==1")
    monkeypatch.setenv("UV_OVERRIDE", str(cli.folder / "overrides"))
    result = bisect(cli, "--package", "demo", "--good", "1", "--bad", "2", "--", "true", code=2)
    assert "uv chose demo 1 in place of demo==2" in result["message"]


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


@pytest.mark.parametrize(("nightly", "gap"), [("3.dev1", "1 and 2"), ("2.dev9", "1 and 2.dev9")])
def test_that_the_nightlies_are_gone_is_said_before_any_commit_is_built(cli, index, nightly, gap):
    commits = linear(cli.folder / "repo", ["", "", ""])
    for folder, version, number in [(index, "1", 0), (index, "2", 2), (cli.folder / "nightlies", nightly, 2)]:
        wheel(folder, "demo", version, {"demo/version.py": f"git_version = {commits[number]!r}; assert not {number}"})
    options = ["--source", "repo", "--build", "false"]
    command = ["python", "-c", "import demo.version"]
    with serving(cli.folder / "nightlies") as nightlies:
        ends = ["--good", "1", "--bad", "2"]
        shown = invoke(cli, "--package", "demo", *ends, "--nightlies", nightlies, *options, "--", *command)
    said = f"no nightly between {gap}. PyTorch's keeps only about the last 60. All the commits"
    assert shown.stderr.index(said) < shown.stderr.index("Searching 2 commits")
    assert "no nightly between" in shown.stdout


# Stands in for `python -m build` in PyTorch's tree. It looks for MKL as CMake would, and declares what setup.py does.
BUILD = f"""import os, pathlib, sys
sys.path.append({str(Path(__file__).parents[1] / "support")!r})
from indexes import wheel

assert os.environ["BLAS"] == "MKL" and pathlib.Path(os.environ["CMAKE_INCLUDE_PATH"], "mkl.h").exists()
assert pathlib.Path(os.environ["CMAKE_LIBRARY_PATH"], "libmkl_core.a").read_text() == "1"
extra = os.environ.get("PYTORCH_EXTRA_INSTALL_REQUIREMENTS", "")
wheel(pathlib.Path("out"), "torch", "2.9.0a0", requires=filter(None, extra.split("|")))
os.rename("out/torch", "dist")
"""


@pytest.mark.skipif(sysconfig.get_platform() != "linux-x86_64", reason="MKL is for x86")
def test_the_recipe_links_mkl_and_gives_each_commit_its_own_triton(cli, index, monkeypatch):
    monkeypatch.setattr("speedtrap.bisect.request.is_cpu_work", lambda _: False)
    for name in ("pip", "setuptools", "numpy", "cmake", "ninja", "wheel"):
        wheel(index, name, "1")
    wheel(index, "build", "1", {"build/__main__.py": BUILD})
    for version in "12":
        for name, file in (("mkl_static", "lib/libmkl_core.a"), ("mkl_include", "include/mkl.h")):
            wheel(cli.folder / "mkl", name, version, {f"{name}-{version}.data/data/{file}": version})
    for folder in (cli.folder / "mkl").iterdir():
        folder.rename(index / folder.name.replace("_", "-"))
    torch = Repo(cli.folder / "pytorch")
    for pin, figure in (("a", 10), ("b", 15)):
        wheel(cli.folder / "nightlies", "triton", f"3.4.0+git{pin * 8}", {"triton.py": f"print({figure})"})
        pins = {"triton_version.txt": "3.4.0", "ci_commit_pins/triton.txt": pin * 40}
        pins |= {"common/install_mkl.sh": "MKL_VERSION=1"}
        torch.commit({f".ci/docker/{name}": text for name, text in pins.items()} | {"requirements.txt": "numpy"})
    commits = torch.write()
    options = ["--repo", "pytorch", "--recipe", "pytorch", "--good", commits[0], "--bad", "main"]
    command = ["--", "python", "-c", "import triton"]
    assert "no index has Triton 3.4.0+gitaaaaaaaa" in bisect(cli, *options, *command, code=2)["message"]
    with serving(cli.folder / "nightlies") as nightlies:
        [change] = bisect(cli, *options, "--nightlies", nightlies, *command)["changes"]
    assert (change["suspects"], change["changed_with"]) == (
        [commits[1]],
        ["triton 3.4.0+gitaaaaaaaa → 3.4.0+gitbbbbbbbb"],
    )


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

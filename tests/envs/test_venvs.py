"""Environments from an index on loopback."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from indexes import serving, use_only, wheel
from packaging.version import Version

from speedtrap.core.errors import UserError
from speedtrap.envs.indexes import Indexes
from speedtrap.envs.venvs import Environments

pytestmark = pytest.mark.slow


def listed(package, indexes=None):
    return [*map(str, Environments(indexes=indexes).versions(package, Version("0"), Version("9")))]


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
    with pytest.raises(UserError, match="torchvision"):
        chosen("2.8.0", cpu=True)


def test_the_cache_keeps_under_its_limit_and_spares_what_is_in_use(index, monkeypatch):
    monkeypatch.setenv("SPEEDTRAP_CACHE_GB", "0.0025")
    for version in "1234":
        wheel(index, "demo", version, {"demo.py": f"#{version * 1_000_000}"})
    environments = Environments()

    def make(version):
        with environments.use(environments.resolve([f"demo=={version}"])) as made:
            assert subprocess.run([made.path, "-c", "import demo"]).returncode == 0
            return made.prefix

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
        assert listed("Demo") == ["2"]
        assert Environments().resolve(["demo"]).packages == {"demo": "2"}
        monkeypatch.setenv("UV_INDEX", first)
        assert listed("demo") == ["1"]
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
            assert list(made.prefix.glob("lib/*/site-packages/demo.py"))


def test_a_higher_version_elsewhere_does_not_replace_a_nightlys_own_dependency(index, tmp_path):
    wheel(tmp_path / "nightlies", "demo", "1.dev1", requires=["helper"])
    wheel(tmp_path / "nightlies", "helper", "1")
    wheel(index, "helper", "99")
    with serving(tmp_path / "nightlies") as url:
        environments = Environments(indexes=Indexes.configured().adding(url))
        assert environments.resolve(["demo==1.dev1"]).packages["helper"] == "1"


def test_versions_are_listed_for_any_platform_and_a_yanked_one_only_by_name(index, tmp_path):
    for version in ("1", "2", "3rc1", "3", "3+cpu", "4"):
        wheel(index, "demo", version)
    (index / "demo/demo-4-py3-none-any.whl").rename(index / "demo/demo-4-py3-none-win_amd64.whl")
    links = [f'<a href="{file.name}" {"data-yanked" if "-2-" in file.name else ""}>-</a>' for file in index.glob("*/*")]
    (index / "demo/index.html").write_text("".join(links))
    assert listed("demo") == ["1", "3rc1", "3", "4"]
    assert Environments().newest("demo==2") == Version("2")
    for version in ("2.dev1", "5.dev1"):
        wheel(tmp_path / "nightlies", "demo", version)
    with serving(tmp_path / "nightlies") as url:
        assert listed("demo", Indexes.configured().adding(url)) == ["1", "2.dev1", "3rc1", "3", "4", "5.dev1"]


def test_an_index_that_fails_is_not_taken_for_an_empty_one(index, monkeypatch):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setattr("indexes._Quiet.do_GET", lambda handler: handler.send_error(500))
    with pytest.raises(UserError, match="500"):
        listed("demo")


def test_asking_uv_for_its_indexes_writes_no_file_of_the_users(tmp_path, monkeypatch):
    with serving(tmp_path / "links") as url:
        (tmp_path / "uv.toml").write_text(f'[pip]\noutput-file = "{tmp_path}/pins.txt"\nfind-links = ["{url}/"]')
        use_only(monkeypatch, tmp_path, UV_CONFIG_FILE=str(tmp_path / "uv.toml"))
        monkeypatch.delenv("UV_NO_CONFIG")
        assert Indexes.configured().find_links == (f"{url}/",)
    assert not (tmp_path / "pins.txt").exists()

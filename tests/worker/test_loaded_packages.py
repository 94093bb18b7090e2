import shutil

from history_files import write

from speedtrap.worker import environment


def test_a_package_with_a_compiled_program_is_not_judged_by_its_modules(tmp_path, monkeypatch):
    for name in ("builder", "linter"):
        facts = {"METADATA": f"Name: {name}", "RECORD": f"{name}/__init__.py,,\n../bin/{name},,\n"}
        write(tmp_path / f"lib/{name}-1.dist-info", facts | {"top_level.txt": name})
    write(tmp_path, {"bin/linter": "#!/usr/bin/python\nimport linter"})
    shutil.copy(shutil.which("sh"), tmp_path / "bin/builder")
    monkeypatch.setattr("sys.path", [str(tmp_path / "lib")])
    assert environment.modules_by_package() == {"linter": ["linter"]}

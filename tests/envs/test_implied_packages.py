from pathlib import Path

from speedtrap.envs import implied_packages
from speedtrap.envs.installs import Packages
from speedtrap.envs.interpreter import Installation
from speedtrap.envs.venvs import Environments
from speedtrap.plan.selection import Selection


def install(folder, name, module, from_folder=False):
    (record := folder / f"{name}-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: 1")
    (record / "RECORD").write_text(f"{module}/__init__.py,,\n")
    if from_folder:
        (record / "direct_url.json").write_text("{}")


def test_imports_imply_packages_and_no_name_is_guessed(tmp_path):
    (tmp_path / "models.py").write_text("import os, yaml, helper, speedtrap, my_private_project")
    (tmp_path / "helper.py").write_text("import models\ndef build():\n    from transformers import AutoModel")
    selection = Selection((str(tmp_path / "models.py"), "timm_models"))
    install(packages := tmp_path / "site-packages", "PyYAML", "yaml")
    install(packages, "speedtrap", "speedtrap")
    install(packages, "mine", "my_private_project", from_folder=True)
    installed = Installation(Path(), Path(), [packages])
    assert implied_packages.needed_by(selection, installed) == {"torch", "pyyaml", "transformers", "timm"}


def test_a_torchvision_from_a_file_follows_torch(tmp_path):
    install(folder := tmp_path / "site-packages", "torchvision", "torchvision", from_folder=True)
    packages = Packages(Environments(), tmp_path, cpu=True, below=Installation(Path(), Path(), [folder]))
    assert (packages.beside(["torch==2.8.0"]), packages.beside(["timm==1.0"])) == (["torchvision"], [])

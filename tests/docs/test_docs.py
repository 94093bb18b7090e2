"""The examples in the manual work as written."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.compiles
def test_the_example_workloads(cli):
    (cli.folder / "models.py").write_text("\n".join(blocks("docs/guides/workloads.md", "python")))
    outcomes = cli.measure("models.py", "--mode", "training", "--config", "aot_eager", "--batch-size", 3)
    assert [(name, each["status"], each["batch_size"]) for (name, _), each in outcomes.items()] == [
        ("Mlp", "pass", 3),
        ("encoder", "pass", 3),
    ]


def test_the_example_settings(cli):
    (cli.folder / "speedtrap.toml").write_text(blocks("docs/reference/configs.md", "toml")[0])
    cells = cli.planned("--plan", "nightly", "--device", "cpu")
    assert {cell["config"] for cell in cells} == {"default", "tuned"}
    assert not [cell for cell in cells if "nfnet" in cell["workload"]]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

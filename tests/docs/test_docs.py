"""The examples in the manual work as written."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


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
    (cli.folder / "speedtrap.toml").write_text(blocks("docs/reference/settings.md", "toml")[0])
    cells = cli.planned("--plan", "nightly", "--device", "cpu")
    assert {cell["config"] for cell in cells} == {"default", "tuned"}
    assert not [cell for cell in cells if "nfnet" in cell["workload"]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name for page in PAGES if page.name != "README.md" and f"({page.relative_to(ROOT)})" not in readme
    ] == []


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`([\w/]*\w(?:\.py|\.sh|/))`", (ROOT / "docs/architecture.md").read_text())
    assert [path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "src/speedtrap"))] == []


def test_the_command_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/make_command_reference.py"))
    assert script["PAGE"].read_text() == script["reference"](), "run: python docs/make_command_reference.py"

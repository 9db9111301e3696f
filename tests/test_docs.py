import re

import pytest
import yaml

from benchmarks import report
from tests.training import ROOT, run_python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


# These pages are followed by tests of their own, which need more than a run of their blocks.
FOLLOWED = {"add-a-backend.md", "add-a-layer.md", "add-an-optimizer.md", "trainers.md"}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize(
    "page", [x for x in PAGES if examples(x) and x.name not in FOLLOWED], ids=lambda x: x.name
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    if "transformers" in examples(page):
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    exec(compile(examples(page), str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("profile", ["cpu", "reference"])
def test_each_step_of_the_tutorial_ends_on_the_loss_of_fp32(profile, tmp_path):
    (tmp_path / "tutorial.py").write_text(examples(ROOT / "docs/tutorial.md"))
    output = run_python("tutorial.py", cwd=tmp_path, env={"APEX_ADAPT_PROFILE": profile})
    fp32, *others = map(float, re.findall(r": loss (\d+\.\d+)$", output, re.MULTILINE))
    assert fp32 < 0.5
    assert others == pytest.approx([fp32] * 4, rel=0.15)
    assert "Linear (head)" in output


def test_the_figures_in_the_docs_are_the_recorded_ones():
    assert report.PAGE.read_text() == report.page(), "run `python -m benchmarks.report`"
    assert report.README.read_text() == report.readme(), "run `python -m benchmarks.report`"
    assert report.headline() in report.README.read_text()
    shown = " ".join(report.SECTIONS.values()).split()
    assert [path.name for path in report.FOLDER.glob("*/*.json") if path.stem not in shown] == []


@pytest.mark.install
def test_following_add_a_backend_gives_one_that_conforms(tmp_path):
    page = (ROOT / "docs/add-a-backend.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL):
        path = tmp_path / "source" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    run_python(
        "-m", "pip", "install", "--quiet", "--target", tmp_path / "site", tmp_path / "source"
    )
    env = {"PYTHONPATH": str(tmp_path / "site")}
    report = run_python("-m", "apex_adapt_cli", "doctor", "--profile", "mine", env=env)
    assert "adopt_weights  mine\n" in report
    assert " 0 failed" in run_python("-m", "apex_adapt.conformance", "mine", env=env)


def test_pre_commit_uses_the_versions_that_ci_does():
    (repo,) = yaml.safe_load((ROOT / ".pre-commit-config.yaml").read_text())["repos"]
    used = {pin for hook in repo["hooks"] for pin in hook["additional_dependencies"]}
    assert used <= set((ROOT / ".ci/requirements.txt").read_text().split())

"""Every Python sample of the guides runs as it stands, and every link between pages leads somewhere."""

import re

import pytest
from support import ROOT, finished, python, script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SELF_CONTAINED = "README flows recovery node-kinds graphs concurrency from-multiprocessing"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem in SELF_CONTAINED.split()], ids=lambda page: page.stem
)
def test_the_samples_run(page, tmp_path):
    samples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert samples
    for sample in samples:
        status, out, err = finished(python(script(tmp_path, sample), cwd=tmp_path))
        assert status == 0, err
        for shown in re.findall(r"^print\(.*\)  # ([\d\[].*)$", sample, re.MULTILINE):
            assert shown in out.splitlines()


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []

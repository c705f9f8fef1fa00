"""The manual's commands and programs. A command's comment holds words that it must print.

A first word in capitals is its outcome, which is checked with the exit status.
"""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from bisect_trt.cli.main import make_parser
from bisect_trt.fix.rewrites import registry
from bisect_trt.sweep.plan import read_plan
from tests.support import FIXTURES, ROOT, environment

README = ROOT / "README.md"
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
PAGES = [
    README,
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    FIXTURES / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
ON_A_GPU = "needs a GPU"
STATUS_OF_OUTCOME = {"AGREE": 0, "BUILDS": 0, "FIXED": 0, "UNVERIFIED": 0, "DIVERGE": 1, "FAILS": 1}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    found = re.findall(
        r"bisect-trt (\w.*?)(?:  # (.*))?$", "".join(blocks(page, "sh")), re.MULTILINE
    )
    return [(shlex.split(line), comment) for line, comment in found]


def without_gpu(page):
    return [(words, comment) for words, comment in commands(page) if comment != ON_A_GPU]


def marked(page):
    on_tensorrt = any(
        "onnxruntime" not in str(w) and "fixtures" in str(w) for w, _ in without_gpu(page)
    )
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.builder] * on_tensorrt)


def links(page):
    """Each relative link, as the file that it leads to and its anchor."""
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / target).resolve() if target else page, anchor


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(FIXTURES, tmp_path / "fixtures")


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if without_gpu(page)])
def test_the_commands_that_need_no_gpu_do_what_the_page_says(command, checkout, page):
    for words, comment in without_gpu(page):
        result = command(*words)
        said = result.out + result.err
        parts = comment.split(": ")
        if parts[0] == "UNVERIFIED" and result.out.startswith("FIXED"):
            parts[0] = "FIXED"  # This machine has a GPU.
        if parts[0] in STATUS_OF_OUTCOME:
            assert result.out.startswith(f"{parts[0]}  "), said
        # The manual's other examples all show a fault.
        assert result.status == STATUS_OF_OUTCOME.get(parts[0], 1), said
        assert all(part in result.text for part in parts), said


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_command_says_what_to_look_for(page):
    assert [words for words, comment in commands(page) if not comment.strip()] == []


def test_the_command_that_installs_and_runs_is_checked_for_its_verdict():
    assert without_gpu(README)[0][1] == "DIVERGE"


def test_the_commands_that_need_a_gpu_have_valid_flags():
    lines = [words for page in PAGES for words, comment in commands(page) if comment == ON_A_GPU]
    assert lines and all(make_parser().parse_args(words).execute for words in lines)


@pytest.mark.parametrize(
    "program", [code for page in PAGES for code in blocks(page, "python")], ids=len
)
def test_the_programs_run(tmp_path, checkout, program):
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment())
    assert done.returncode == 0


def test_the_sweep_file_is_valid(tmp_path, checkout):
    (tmp_path / "zoo.toml").write_text(*blocks(ROOT / "docs/guides/sweep.md", "toml"))
    assert len(read_plan(tmp_path / "zoo.toml", [], [], []).rows) == 2 * 2 * 2 + 2


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    for file, anchor in links(page):
        assert file.exists(), file
        if anchor:
            assert anchor in anchors(file), file


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {file for file, _ in links(README)} <= {README}


def test_every_page_that_the_package_names_exists():
    for source in (ROOT / "bisect_trt").rglob("*.py"):
        for page in re.findall(r"docs/[\w/-]+\.md", source.read_text()):
            assert (ROOT / page).exists(), source


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/how-it-works/architecture.md"])
def test_every_source_file_that_a_page_names_exists(page):
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / page).read_text())
    assert paths
    for path in paths:
        assert (ROOT / path).exists() or (ROOT / "bisect_trt" / path).exists(), path


@pytest.mark.parametrize("page", [README, *GUIDES], ids=name_of)
def test_a_guide_uses_no_word_that_needs_the_glossary(page):
    private = r"\b(?:accused|envelope|marks?|marked|oracle|splice|stretch|stretches)\b"
    assert re.findall(private, page.read_text(), re.IGNORECASE) == []


def test_the_manual_lists_every_operator_that_has_a_rewrite():
    page = (ROOT / "docs/reference/remedies.md").read_text()
    listed = page.partition("## Rewrites")[2].partition("\n#")[0]
    in_a_phrase = re.compile(r"(Batch|Group|Instance|Layer|RMS)Normalization")
    operators = {op_type for rewrite in registry().values() for op_type in rewrite.OP_TYPES}
    unlisted = operators - set(re.findall(r"\w+", listed))
    assert [op_type for op_type in unlisted if not in_a_phrase.fullmatch(op_type)] == []

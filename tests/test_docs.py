"""The manual's commands and programs. A command's comment holds words that it must print.

In capitals they are its verdict, which is checked with the exit status.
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

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ON_A_GPU = "needs a GPU"
STATUS_OF_VERDICT = {"AGREE": 0, "BUILDS": 0, "FIXED": 0, "DIVERGE": 1, "FAILS": 1}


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
    return pytest.param(page, id=page.name, marks=[pytest.mark.builder] * on_tensorrt)


@pytest.fixture(autouse=True)
def checkout(tmp_path):
    shutil.copytree(FIXTURES, tmp_path / "fixtures")


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if without_gpu(page)])
def test_the_commands_that_need_no_gpu_do_what_the_page_says(command, page):
    for words, comment in without_gpu(page):
        result = command(*words)
        said = result.out + result.err
        if comment.isupper():
            assert re.search(f"^{comment}  ", result.out, re.MULTILINE), said
        # The manual's other examples all show a fault.
        parts = comment.split(": ")
        assert result.status == STATUS_OF_VERDICT.get(parts[0], 1), said
        assert all(part in result.text for part in parts), said


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_says_what_to_look_for(page):
    assert [words for words, comment in commands(page) if not comment.strip()] == []


def test_the_first_command_of_all_is_checked_for_its_verdict():
    assert commands(PAGES[0])[0][1] == "DIVERGE"


def test_the_commands_that_need_a_gpu_have_valid_flags():
    lines = [words for page in PAGES for words, comment in commands(page) if comment == ON_A_GPU]
    assert lines and all(make_parser().parse_args(words).execute for words in lines)


@pytest.mark.parametrize(
    "program", [code for page in PAGES for code in blocks(page, "python")], ids=len
)
def test_the_programs_run(tmp_path, program):
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment())
    assert done.returncode == 0


def test_the_sweep_file_is_valid(tmp_path):
    (tmp_path / "zoo.toml").write_text(*blocks(ROOT / "docs/sweep.md", "toml"))
    assert len(read_plan(tmp_path / "zoo.toml", [], [], []).rows) == 2 * 2 * 2 + 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_manual_lists_every_operator_that_has_a_rewrite():
    listed = (ROOT / "docs/fix.md").read_text().partition("### Rewrites")[2].partition("\n#")[0]
    in_a_phrase = re.compile(r"(Batch|Group|Instance|Layer|RMS)Normalization")
    operators = {op_type for rewrite in registry().values() for op_type in rewrite.OP_TYPES}
    unlisted = operators - set(re.findall(r"\w+", listed))
    assert [op_type for op_type in unlisted if not in_a_phrase.fullmatch(op_type)] == []

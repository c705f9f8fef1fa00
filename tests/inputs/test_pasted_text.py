"""Each flag in pasted text is honoured, belongs to another model, or is named in a refusal."""

import itertools
from pathlib import Path

import onnx
import pytest

from bisect_trt.core.options import Request
from bisect_trt.errors import InputError
from bisect_trt.inputs.trtexec import own_flags, parse_trtexec
from bisect_trt.session.load import read_problem
from tests.support import parse

MODEL = Path("/data/head/net.onnx")
CALL = "trtexec --onnx=net.onnx --fp16 --minShapes=x:1x4"
LOG = "&&&& {} TensorRT.trtexec [TensorRT v100700] [b23] # /opt/trt/bin/" + CALL
MEANT = {"fp16": True, "min_shapes": ["x:1x4"]}
WRAPPED = [
    "{}",
    "# {}",
    "#{}",
    "root@orin:/w# {}",
    "(env) me@box:~/w$ sudo {} 2>&1 | tee log",
    "!{}",
    "RUN {} && rm net.onnx",
    'ssh orin "{}" && echo "done"',
    "docker run --device /dev/nvmap --name trtexec -e A=b img sh -c 'cd /w && {}'",
    r'''ssh orin "bash -lc \"{}\""''',
    'sh -c "\n  cd /w\n  {}\n"',
    "os.system('{}')",
    "It's built with `{}`, and it doesn't work.",
    "```bash\n{}\n```",
    "\ufeff{}\r\n",
    "\x1b[32m{}\x1b[0m",
    r"PS D:\my models> {}",
    r"(base) D:\models>{}",
    "> {}",
    "trtexec --onnx=neck.onnx --noTF32\n{}",
    "{}; trtexec --onnx=neck.onnx --saveEngine=n.plan; trtexec --loadEngine=n.plan --shapes=a:1",
    "trtexec --onnx=neck.onnx --noTF32 {}",
    "NVIDIA_TF32_OVERRIDE=0 trtexec --onnx=neck.onnx && {}",
    "# export NVIDIA_TF32_OVERRIDE=0\n{}",
    "python export.py --fp16 --output net.onnx && {}",
]
BREAKS = [" ", " \\\n  ", " \\\r\n", " \\\n> ", " ^\n", " `\n>> ", " \\ ", "\\ ", " ^ ", "\n\t"]


def read(text):
    command = parse_trtexec(text, MODEL)
    assert not command.unhonoured
    return command.options


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_a_command_means_the_same_whatever_surrounds_it(wrapper):
    assert read(wrapper.format(CALL)) == MEANT


@pytest.mark.parametrize(
    "text",
    [
        *(CALL.replace(" ", each) for each in BREAKS),
        *(f"{prefix}{LOG.format('RUNNING')}" for prefix in ("", "12:00:01Z ", "builder-1  | ")),
        f"$ {CALL}\n{LOG.format('RUNNING')}\n[W] It can't say 'why\n{LOG.format('FAILED')}",
        f"{LOG.format('RUNNING')}\n[01/31/2025-09:00:00] [I] You could add --noTF32 to this.",
        CALL.replace("--", "\u2013"),
        CALL.replace("trtexec", "$TRTEXEC"),
        CALL.replace("net.onnx", "<your model> --saveEngine=<engine>"),
        CALL.replace("net.onnx", r"D:\my models\net.onnx"),
        CALL.replace("net.onnx", "cache/models--acme--best-net/net--fp16.onnx"),
        CALL.replace(" --min", " # half precision\n --min"),
        CALL.replace("net.onnx", "exported.onnx"),
        f"trtexec --onnx=neck/net.onnx --noTF32\n{CALL.replace('net.', 'head/net.')}",
    ],
)
def test_logs_line_breaks_and_placeholders_lose_no_flag(text):
    assert read(text) == MEANT


def test_a_command_that_runs_the_engine_adds_its_flags():
    text = f"{CALL} --saveEngine=e.plan\ntrtexec --loadEngine=e.plan --loadInputs=x:x.bin"
    assert read(text) == {**MEANT, "engine": "e.plan", "inputs": ["x=x.bin"]}


@pytest.mark.parametrize("shapes", ["a:1,\\\n  b:2", "a:1, b:2", '"\na:1, b:2"'])
def test_a_list_goes_on_after_its_comma(shapes):
    assert read(f"trtexec --shapes={shapes}") == {"shapes": ["a:1,b:2"]}


def test_a_variable_after_roots_prompt_counts():
    assert read(f"# export NVIDIA_TF32_OVERRIDE=0\n# {CALL}") == {**MEANT, "no_tf32": True}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("trtexec --onnx=net.onnx # --fp16", "has --fp16 in a comment"),
        ("trtexec --onnx=net.onnx \\\n  # --noTF32 \\\n  --fp16", "has --fp16, --noTF32 in"),
        ("MORE='--fp16'; trtexec --onnx=net.onnx $MORE", "has --fp16"),
        ("trtexec --onnx=net.onnx--fp16", "has --fp16"),
        ("trtexec --onnx=/a/long/pa\nth/net.onnx --fp16", "has --fp16"),
        ('["trtexec", "--onnx=net.onnx", "--fp16"]', "has --fp16"),
        ("trtexec --onnx=neck.onnx --fp16; trtexec --onnx=net.onnx; echo --fp16", "has --fp16"),
        ("trtexec --onnx=net.onnx\ntrtexec --onnx=net.onnx --fp16", "differ in --fp16"),
        ("trtexec --onnx=net.onnx\n# trtexec --onnx=net.onnx --fp16", "differ in --fp16"),
        ("trtexec --onnx=a.onnx; trtexec --onnx=b.onnx --fp16", "differ in --fp16"),
        ("trtexec --onnx=net.onnx; trtexec --onnx=$NAME.onnx --fp16", "differ in --fp16"),
        ("trtexec --workspace=64 --workspace=128", "--workspace twice"),
        ("--onnx=neck.onnx --noTF32\n--onnx=net.onnx", "--onnx twice"),
        ("trtexec --loadInputs=x.bin", "Cannot read trtexec's --loadInputs=x.bin"),
        ("$env:NVIDIA_TF32_OVERRIDE = '0'; trtexec --fp16", "has NVIDIA_TF32_OVERRIDE in a form"),
        ("ENV NVIDIA_TF32_OVERRIDE 0\nRUN trtexec --fp16", "has NVIDIA_TF32_OVERRIDE in a form"),
        ("./build_engine.sh", "no trtexec command"),
    ],
)
def test_a_flag_that_cannot_be_placed_is_named(text, words):
    with pytest.raises(InputError, match=words):
        parse_trtexec(text, MODEL)


def test_no_character_beside_a_flag_makes_it_vanish():
    marks = [*" \n\\^`'\"#<>|&;$(),=", "", "\\\n", " # ", " > ", " <", "> "]
    for before, after in itertools.product(marks, repeat=2):
        text = f"trtexec --onnx=net.onnx{before}--fp16{after} --verbose"
        try:
            assert parse_trtexec(text, MODEL).options.get("fp16"), text
        except InputError as error:
            assert "--fp16" in str(error) or "never closed" in str(error), text


@pytest.mark.parametrize(
    "text",
    [
        "docker run -e KEY=hunter2 image trtexec --fp16 && curl -u me:hunter2 host",
        "docker run --rm -e KEY=hunter2 image build.sh --fp16",
        "docker run --env=KEY=hunter2 image $TRTEXEC --fp16",
        "sshpass -phunter2 ssh orin $TRTEXEC --fp16",
        "LD_PRELOAD=/hunter2/lib.so trtexec --fp16 hunter2 --token hunter2",
        "trtexec --fp16 --remoteAutoTuningConfig=ssh://me:hunter2@board:22",
    ],
)
def test_no_word_that_may_be_a_key_is_passed_on(text):
    command, shared = parse_trtexec(text, MODEL), own_flags(text, MODEL)
    assert command.options == {"fp16": True} and "hunter2" not in f"{command} {shared}"
    assert shared.startswith("trtexec --fp16") and own_flags(shared, MODEL) == shared


@pytest.mark.parametrize(
    ("line", "own", "note"),
    [
        (f"NVIDIA_TF32_OVERRIDE=0 {CALL} --verbose", {}, "--fp16 --minShapes=x:1x4 --noTF32."),
        ("trtexec --onnx=net.onnx", {}, "no build setting."),
        (
            "--workspace=64",
            {"workspace": "1G"},
            "--workspace=64. The line gives way to your own --workspace.",
        ),
    ],
)
def test_the_first_note_gives_the_settings_that_were_taken(tmp_path, line, own, note):
    onnx.save(parse("g (float[n,4] x) => (float[n,4] y) { y = Neg(x) }"), tmp_path / "net.onnx")
    notes = []
    read_problem(Request(tmp_path / "net.onnx", trtexec=line, **own), tmp_path, notes)
    assert notes == [f"Taken from your trtexec line: {note}"]

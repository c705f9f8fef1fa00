"""A pasted line means what it means to a shell, and then to that version of trtexec."""

import shlex
import subprocess
from pathlib import Path

import onnx
import pytest

from bisect_trt.core.experiment import EngineInfo
from bisect_trt.core.options import Request
from bisect_trt.engines.table import ENGINES
from bisect_trt.errors import InputError
from bisect_trt.fix.flags import build_flags
from bisect_trt.inputs.shell import commands_in
from bisect_trt.inputs.trtexec import parse_trtexec
from bisect_trt.session.build_flags import as_this_version_reads
from bisect_trt.session.commands import polygraphy_flags, trtexec_flags
from bisect_trt.session.load import read_problem
from tests.support import parse

PLAIN = """g (float[n,4] x, int64[2] rows) => (float[2,4] y) {
    picked = Gather(x, rows)  norm1 = Neg(picked)  norm2 = Exp(norm1)  y = Tanh(norm2) }"""
QUANTISED = """g (float[4] x) => (float[4] y) <float s = {0.1}, int8 z = {0}> {
    q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"""
MIB = 1 << 20
MODEL = Path("m.onnx")


def classic(version, capability=86):
    weak, gpu = not version.startswith("11"), f"GPU (sm_{capability})"
    return EngineInfo("tensorrt", version, gpu, precision_flags=weak, kind=ENGINES["tensorrt"])


@pytest.fixture
def read(tmp_path):
    def under(engine, line, text=PLAIN, **own):
        onnx.save(parse(text, 17), tmp_path / "m.onnx")
        request, warnings = Request(tmp_path / "m.onnx", trtexec=line, **own), []
        problem = read_problem(request, tmp_path, [])
        return as_this_version_reads(problem, request, engine, warnings.append), " ".join(warnings)

    return under


@pytest.mark.parametrize(
    "line",
    [
        r"""--a=\'in:0\':1x3 "--b=it's" '--c="d e"'""",
        "--a > log --b 2>&1 --c <log --d",
        r"""--a=b#c --d # a remark""",
        r"""--a=x\ y --b=\*:fp32 "--c=\"q\" \\" --d='a;b&&c|d'""",
        '--a \\\n --b=""x',
    ],
)
def test_words_are_those_that_a_shell_finds(line, tmp_path):
    script = f"""show() {{ printf '%s\\0' "$@" >&3; }}; exec 3>&1; : > log; show {line}"""
    found = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True)
    assert [command.words for command in commands_in(line)] == [found.split("\0")[:-1]]


@pytest.mark.parametrize(
    "line",
    [
        "trtexec --fp16 && echo --done",
        "trtexec --fp16 | tee -a log",
        "trtexec &> log --fp16 # half",
        "cd -P /models && sudo -E /usr/src/tensorrt/bin/trtexec\n  --onnx=m.onnx\n  --fp16\nls -l",
        "docker run --rm --gpus all image trtexec --fp16",
        "&&&& FAILED TensorRT.trtexec [TensorRT v8601] # trtexec --fp16",
        "--fp16 --avgTiming=8 --noCompilationCache --memPoolSize=dlaSRAM:1 --useDLACore=-1",
        "--fp16 --noBuilderCache --timingCacheFile=unread",
    ],
)
def test_only_trtexecs_own_words_count(line):
    command = parse_trtexec(line, MODEL)
    assert (command.options, command.unhonoured) == ({"fp16": True}, [])


def test_variables_are_honoured_or_listed(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    line = "export NVIDIA_TF32_OVERRIDE=0; M=m CUDA_VISIBLE_DEVICES=2,5 LD_PRELOAD=a.so trtexec "
    command = parse_trtexec(line + "--device=1 --verbose $MORE --maxAuxStreams=many", MODEL)
    assert command.options == {"no_tf32": True, "device": 5}
    assert command.unhonoured == ["$MORE", "--maxAuxStreams=many", "LD_PRELOAD"]
    assert parse_trtexec("trtexec --fp16; NVIDIA_TF32_OVERRIDE=0 app", MODEL).options == {
        "fp16": True
    }


def test_profiles_go_by_their_numbers(read):
    line = "--profile=1 --optShapes=x:9x4 --profile=0 --minShapes=x:2x4 --maxShapes=x:12x4 "
    problem, _ = read(classic("10.3.0"), line + "--useProfile=1")
    assert [[shape[0] for shape in p["x"].shapes] for p in problem.profiles] == [
        [2, 12, 12],
        [9] * 3,
    ]
    assert problem.used_profile == 1 and problem.samples[0].feeds["x"].shape == (9, 4)
    old, new = (
        build_flags(problem.config, problem.profiles, classic(version), problem.graph)
        for version in ("8.6.1", "10.3.0")
    )
    assert (
        len(old) == 3 and read(classic("10.3.0"), shlex.join(new))[0].profiles == problem.profiles
    )


@pytest.mark.parametrize(
    ("version", "size", "read_as"),
    [
        ("8.6.1", "1G", MIB),
        ("8.6.1", "4096MiB", None),
        ("10.0.1", "2K", 2048 * MIB),
        ("10.3.0", "4096MiB", 4096),
        ("10.3.0", "1G", None),
        ("11.1.0", "2GB", 2),
        ("11.1.0", "0.5", None),
    ],
)
def test_a_pool_is_as_large_as_that_version_reads_it(read, version, size, read_as):
    engine = classic(version)
    problem, warned = read(engine, f"--memPoolSize=workspace:{size}")
    meant = read(engine, "", workspace=size)[0].config.flat()["workspace_bytes"]
    assert problem.config.flat()["workspace_bytes"] == (read_as or meant)
    assert (f"as {read_as:,} bytes" in warned) if read_as else not warned
    printed = shlex.join(trtexec_flags(problem.config, engine, problem.graph))
    assert read(engine, printed)[0].config == problem.config


def test_what_we_print_is_read_back_alike(read, tmp_path):
    (plugin := tmp_path / "p.so").touch()
    line = f"""--fp16 --bf16 --noTF32 --memPoolSize=workspace:2G,tacticSharedMem:48K
        --tacticSources=-CUDNN,+CUBLAS --maxAuxStreams=0 --dynamicPlugins={plugin}
        --precisionConstraints=prefer --layerPrecisions=norm*:fp32 --layerOutputTypes=y:fp16"""
    problem, warned = read(engine := classic("10.16.0"), line)
    assert (problem.unhonoured, warned, problem.config.pinned) == ((), "", ("norm1", "norm2"))
    printed = trtexec_flags(problem.config, engine, problem.graph)
    assert len(printed) == 10 and read(engine, shlex.join(printed))[0].config == problem.config
    assert polygraphy_flags(problem.config, engine, problem.graph) is None


def test_a_tactic_source_that_the_version_lacks_is_not_printed(read):
    problem, _ = read(engine := classic("11.1.0"), "--tacticSources=-cublasLt,-JIT_CONVOLUTIONS")
    printed = trtexec_flags(problem.config, engine, problem.graph)
    assert printed == ["--tacticSources=-JIT_CONVOLUTIONS"] and not problem.unhonoured


def test_strong_typing_switches_precisions_and_constraints_off(read):
    line = "--fp16 --int8 --stronglyTyped --precisionConstraints=obey --layerPrecisions=y:fp32"
    problem, warned = read(classic("10.3.0"), line)
    assert problem.config.flags() == {"strongly_typed": True}
    assert "switches off --fp16 and --int8" in warned and "no effect in a strongly" in warned


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        (classic("8.6.1"), ["--fp16", "--int8"]),
        (classic("10.3.0", 75), ["--fp16", "--int8"]),
        (classic("10.3.0"), ["--fp16", "--bf16", "--int8"]),
        (classic("11.1.0"), []),
    ],
)
def test_best_is_what_the_version_and_the_gpu_have(read, engine, flags):
    problem, warned = read(engine, "--best", QUANTISED)
    assert trtexec_flags(problem.config, engine, problem.graph) == flags
    assert ("has no --best" in warned) == (not flags)


@pytest.mark.parametrize(
    ("version", "flags", "pinned", "words"),
    [
        ("8.6.1", "=obey --layerPrecisions=norm*:fp32,y:fp32", ("y",), "norm* is a name"),
        ("10.3.0", "=none --layerPrecisions=y:fp32", (), "no effect without"),
        ("10.3.0", "=obey --layerPrecisions=why:fp32", (), "No node is named why"),
        ("10.3.0", "=obey --layerPrecisions=*:fp16,*2:fp32", ("norm2",), "trtexec takes any"),
        ("11.1.0", "=obey --layerPrecisions=y:fp32", ("y",), "another version's"),
    ],
)
def test_a_constraint_that_may_not_do_what_was_meant_is_told(read, version, flags, pinned, words):
    problem, warned = read(classic(version), f"--fp16 --precisionConstraints{flags}")
    assert problem.config.pinned == pinned and words in warned and not problem.unhonoured


@pytest.mark.parametrize(
    ("version", "flag"),
    [
        ("10.3.0", "--inputIOFormats=fp16:hwc8,int64:chw"),
        ("10.3.0", "--inputIOFormats=fp16:chw"),
        ("10.3.0", "--outputIOFormats=int8:chw"),
        ("11.1.0", "--tacticSources=+CUBLAS"),
    ],
)
def test_what_cannot_be_done_is_listed(read, version, flag):
    assert read(classic(version), flag)[0].unhonoured == (flag,)


@pytest.mark.parametrize(
    ("version", "line", "words"),
    [
        ("10.3.0", "--onnx='m.onnx", "never closed"),
        ("10.3.0", "--best", "--best cannot be reproduced"),
        ("10.3.0", "--profile=1 --optShapes=x:1x4", "no shapes for profile 0"),
        ("10.3.0", "--optShapes=x:1x4 --useProfile=1", "no profile 1"),
        ("10.3.0", "--outputIOFormats=fp16:chw,fp16:chw", "number of output formats"),
        ("10.3.0", "--precisionConstraints=obey --layerPrecisions=y:fp16", "held to fp16"),
        ("10.3.0", "--memPoolSize=workspace:much", "Cannot read the size"),
        ("11.1.0", "--fp16 --bf16", "weakly typed builder"),
    ],
)
def test_a_line_that_trtexec_would_refuse_is_an_error(read, version, line, words):
    with pytest.raises(InputError, match=words):
        read(classic(version), line)

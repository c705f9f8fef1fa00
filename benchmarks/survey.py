"""Builds many architectures in FP32 and FP16, and has `fix` repair those that come out wrong.

    python -m benchmarks.survey FOLDER [--jobs 12] [--only PATTERN]

`benchmarks.steady`, which has none of our code, says what is wrong before and after.
"""

import argparse
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.cures import exported, fix, what_it_did

NAMES = """
res2net50_26w_4s seresnet18 dla34 cspresnet50 regnety_008 regnetx_004 resnest14d skresnet18
ecaresnet26t resnetv2_50 legacy_xception selecsls42b dpn68 gernet_s repvgg_a0 ese_vovnet19b_dw
ghostnet_100 rexnet_100 mnasnet_100 lcnet_050 tinynet_e fbnetc_100 botnet26t_256 lambda_resnet26t
tresnet_m hgnetv2_b0 mobilevit_xxs edgenext_xx_small poolformer_s12 pit_ti_224 deit_tiny_patch16_224
resmlp_12_224 gmlp_ti16_224 convit_tiny visformer_tiny coat_lite_tiny efficientformer_l1
text:distilbert text:electra text:albert text:mpnet text:squeezebert
image:segformer image:regnet image:mobilenet_v2 image:yolos
""".split()
WRONG_FROM = 0.05  # Healthy engines give up to 3% with these weights.


def screened(model, sample, *flags):
    """What a plain build of the last model gives. None if there is no build."""
    command = [sys.executable, "-m", "benchmarks.steady", model, sample, *flags]
    ended = subprocess.run(command, capture_output=True, text=True)
    return None if ended.returncode else json.loads(ended.stdout.splitlines()[-1])[-1]


def is_wrong(seen):
    return bool(seen["changes"]) or seen["error"] > WRONG_FROM


def _said(seen):
    if seen is None:
        return "no build"
    return f"{seen['error']:.1e}, {seen['changes']} changes in {seen['runs']} runs"


def survey(name, folder, limit):
    if (model := exported(name, folder)) is None:
        print(f"| {name} | | not exported |", flush=True)
        return
    sample = model.with_suffix(".npz")
    for precision, flags in (("FP32", []), ("FP16", ["--fp16"])):
        before = screened(model, sample, *flags, "--runs", "100")
        cells = [name, precision, _said(before)]
        if before and is_wrong(before):
            limits = ["--workers", "1", "--time-limit", str(limit)]
            written, seconds, findings = fix(model, f"{model.stem}.{precision}", flags + limits)
            after = written and screened(model, sample, written, "--runs", "500")
            result = "repaired" if after and not is_wrong(after) else "MISSED"
            cells += [result, f"{seconds:.0f} s", _said(after), what_it_did(findings)]
        print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("--only", default="", help="a pattern for the architectures' names")
    parser.add_argument("--time-limit", type=float, default=180, help="for each `fix`")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    names = [name for name in NAMES if re.search(arguments.only, name)]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for future in [
            pool.submit(survey, n, arguments.folder, arguments.time_limit) for n in names
        ]:
            future.result()


if __name__ == "__main__":
    main()

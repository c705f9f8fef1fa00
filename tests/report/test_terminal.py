import dataclasses

from bisect_trt import findings
from bisect_trt.report.terminal import as_text
from tests.support import ROOT


def test_of_many_findings_the_later_ones_get_a_line_each():
    saved = findings.load(ROOT / "tests/stored/format-1-fusion.json")
    (finding,) = saved.findings
    nodes = (dataclasses.replace(finding.nodes[0], scope="head", source="net.py:7"),)
    many = [dataclasses.replace(finding, summary=f"Fault {n}.", nodes=nodes) for n in range(1, 21)]
    few, all_of_them = (
        as_text(dataclasses.replace(saved, findings=tuple(many[:count]))) for count in (5, 20)
    )
    assert len(all_of_them.splitlines()) - len(few.splitlines()) == 15
    assert "20. Fault 20. (fusion, proven; in head, net.py:7)" in all_of_them

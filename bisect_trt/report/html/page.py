"""Puts the page together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Sized
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from bisect_trt.core.findings import Finding, Findings, Measurement, NodeInfo, Picture
from bisect_trt.report import text
from bisect_trt.report.conversion import conversion_rows
from bisect_trt.report.fix_rows import fix_rows
from bisect_trt.report.html.depth import depth_chart
from bisect_trt.report.html.graph import graphs
from bisect_trt.report.html.markup import Child, table, tag
from bisect_trt.report.html.quantisation import quantisation_charts
from bisect_trt.report.html.tensor import heat_map, value_plot
from bisect_trt.report.quantisation import quantisation_rows

GENERATOR = '<meta name="generator" content="bisect-trt">'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_ROWS = 200
_OPEN_ROWS = 8
_LONGEST_OPEN_LINE = 600


def render(findings: Findings) -> str:
    title = f"{findings.label}, {findings.model.get('path', 'a model')}"
    return document(title, _sections(findings))


def document(title: str, sections: Iterable[Child], more_style: str = "") -> str:
    style = tag("style")
    shared = resources.files(__package__).joinpath("style.css")
    style.text = shared.read_text(encoding="utf-8") + more_style
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="generator", content="bisect-trt"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"bisect-trt: {title}"),
        style,
    )
    body = tag("body", tag("main", *sections))
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", "html")


def _sections(findings: Findings) -> Iterator[Child]:
    fix = findings.fix
    if fix:
        yield _headline("h1", fix.status, fix.summary)
    else:
        yield _headline("h1", findings.label, findings.summary)
    where = (findings.model.get("path"), findings.environment.get("gpu"), text.spent(findings.cost))
    yield tag("p", " · ".join(filter(None, where)), class_="quiet")
    if fix:
        rows = fix_rows(fix, findings, most_characters=1 << 20)
        yield tag("section", tag("h2", "The fix"), _facts(rows))
        if text.diagnosis_adds_to_fix(findings):
            lead = tag("p", f"{text.BEFORE_THE_FIX}:", class_="quiet")
            yield tag("section", lead, _headline("h2", findings.label, findings.summary))
    if findings.conversion:
        rows = conversion_rows(findings.conversion)
        yield tag("section", tag("h2", "Conversion"), _facts(rows))
    for position, finding in enumerate(findings.findings, 1):
        title = f"{position}. {finding.summary}" if len(findings.findings) > 1 else "The fault"
        next_step = "" if text.is_superseded(findings) else finding.next_step
        yield tag("section", tag("h2", title), *_finding(finding, next_step))
    if actual := findings.actual:
        said = _facts([("Actual", [actual.summary])])
        outputs = _measurements(text.worst_first(actual.outputs), "actual.outputs")
        yield tag("section", tag("h2", "Your outputs"), outputs, said)
    if cost := findings.quantisation:
        facts = _facts(quantisation_rows(cost))
        yield tag("section", tag("h2", "Quantisation"), facts, *quantisation_charts(cost))
    covered = ["; ".join((f"{c.label} ({c.sizes})", *c.filled)) for c in findings.covered]
    suspects = list(findings.suspects)
    if findings.unlisted_suspects:
        suspects.append(f"and {findings.unlisted_suspects:,} more")
    overall = _facts(
        [
            ("Covers", covered),
            ("Reach", [text.reach(findings.reach)] if findings.reach else ()),
            ("Suspects", [", ".join(suspects)]),
            ("Caller", [findings.checklist_in_brief]),
            ("Tensors", findings.checklist),
            ("Layers", findings.engine_layers),
            ("Warning", findings.warnings),
            ("Note", findings.notes),
            ("Next", [findings.next_step]),
        ]
    )
    if findings.outputs or len(overall):
        outputs = _measurements(text.worst_first(findings.outputs), "outputs")
        yield tag("section", tag("h2", "The whole model"), outputs, overall, _shapes(findings))
    yield tag("section", tag("h2", "Experiments"), _experiments(findings))
    about = {**findings.model, "flags": " ".join(findings.flags or ()), **findings.environment}
    yield tag("section", tag("h2", "The run"), _facts((k, [v]) for k, v in about.items()))


def _headline(level: str, verdict: str, summary: str) -> Element:
    return tag(level, tag("span", verdict.upper(), class_=f"verdict {text.mood(verdict)}"), summary)


def _finding(finding: Finding, next_step: str) -> Iterator[Child]:
    proof = [f"{'✓' if item.holds else '✗'} {item.detail}" for item in text.proof(finding)]
    yield _facts(
        [
            ("Kind", [text.kind_in_words(finding)]),
            (
                "Error",
                [finding.message] if finding.kind in ("unsupported", "model", "tactic") else [],
            ),
            *text.circumstances(finding),
            ("Proof", proof),
            ("Versions", text.versions(finding)),
            ("Also", finding.remarks),
            ("Next", [next_step]),
        ]
    )
    if finding.nodes:
        yield _nodes(finding.nodes)
    picture = finding.picture
    if picture is None:
        errors = (*finding.input_errors, *finding.output_errors, *finding.path)
        yield _measurements(errors, "findings")
        return
    yield depth_chart(finding, picture.points)
    yield tag("div", *graphs(finding, picture), _inside(finding, picture), class_="beside graphs")


def _inside(finding: Finding, picture: Picture) -> Element | None:
    if not picture.tensor:
        return None
    rank = max((axis + 1 for heat in picture.heat for axis in heat.axes), default=0)
    plots = [*(heat_map(heat, rank) for heat in picture.heat), value_plot(picture.values)]
    count = "" if finding.wrong_elements is None else f": {finding.wrong_elements:,} wrong"
    worst = [(str(list(e.index)), e.expected, e.actual) for e in finding.worst_elements]
    return tag(
        "div",
        tag("h3", "Inside ", tag("code", picture.tensor), count),
        tag("div", *plots, class_="beside"),
        table(("Worst elements", "Expected", "Actual"), worst) if worst else None,
        class_="inside",
    )


def _nodes(nodes: Sequence[NodeInfo]) -> Element:
    def row(node: NodeInfo) -> tuple[Child, ...]:
        shapes = (", ".join(map(text.type_of, group)) for group in (node.inputs, node.outputs))
        origin = tag("div", text.origin(node), class_="quiet")
        name = tag("div", origin, tag("code", node.name), class_="named")
        return name, text.operator(node), " → ".join(shapes)

    header = ("Node", "Operator", "Types")
    shown = tag("div", table(header, map(row, nodes[:_MOST_ROWS])), _more(nodes, "nodes"))
    return _folded(f"{len(nodes)} nodes", len(nodes), shown)


def _measurements(measurements: Sequence[Measurement], key: str) -> Element | None:
    rows = [
        (
            tag("code", found.tensor),
            text.error_of(found),
            "" if found.noise is None else text.number(found.noise),
            text.state_of(found),
        )
        for found in measurements[:_MOST_ROWS]
    ]
    header, rest = (
        ("Tensor", "Relative error", "Rounding noise", "Verdict"),
        measurements[_OPEN_ROWS:],
    )
    if len(rest) < _OPEN_ROWS:
        return table(header, rows) if rows else None
    summary = tag("summary", f"{len(rest):,} more, {text.states_of(rest)}")
    folded = tag("details", summary, table(header, rows[_OPEN_ROWS:]), _more(measurements, key))
    return tag("div", table(header, rows[:_OPEN_ROWS]), folded)


def _more(items: Sized, key: str) -> Element | None:
    rest = len(items) - _MOST_ROWS
    return tag("p", text.more(rest, key), class_="quiet") if rest > 0 else None


def _shapes(findings: Findings) -> Element | None:
    """Covers names the sizes, and this spells them out."""
    if not findings.covered:
        return None
    lines = [tag("p", line, class_="quiet") for line in findings.covers[:_MOST_ROWS]]
    summary = tag("summary", "The shape of every input")
    return tag("details", summary, *lines, _more(findings.covers, "covers"))


def _experiments(findings: Findings) -> Element:
    rows = [
        (str(n), e.step, f"{e.nodes:,}", str(e.outputs), e.showed or e.outcome, f"{e.seconds:.1f}")
        for n, e in enumerate(findings.experiments, 1)
    ]
    if not rows:
        reused = " Every result was reused from earlier runs." if findings.cost.recalled else ""
        return tag("p", f"Nothing was built.{reused}")
    header = ("", "Step", "Nodes", "Outputs", "It showed", "Seconds")
    return _folded(f"{len(rows)} builds", len(rows) // 3, table(header, rows))


def _folded(summary: str, rows: int, content: Element) -> Element:
    return content if rows <= _OPEN_ROWS else tag("details", tag("summary", summary), content)


def _facts(rows: Iterable[tuple[str, Sequence[str]]]) -> Element:
    parts = []
    for label, lines in rows:
        shown = [_line(label, line) for line in lines[:_MOST_ROWS] if line]
        if len(lines) > _MOST_ROWS:
            shown.append(tag("div", f"and {len(lines) - _MOST_ROWS} more, in the JSON"))
        if shown:
            content = _folded(f"{len(lines)} lines", len(shown), tag("div", *shown))
            parts += [tag("dt", label), tag("dd", content)]
    return tag("dl", *parts)


def _line(label: str, line: str) -> Element:
    """A next step quotes its commands in backticks."""
    if len(line) > _LONGEST_OPEN_LINE:
        return tag("details", tag("summary", f"{line[:100]}…"), tag("code", line))
    pieces = line.split("`") if label == "Next" and line.count("`") % 2 == 0 else [line]
    return tag("div", *(tag("code", piece) if n % 2 else piece for n, piece in enumerate(pieces)))

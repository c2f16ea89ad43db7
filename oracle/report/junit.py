"""JUnit XML: a test case for each check."""

import re
from typing import TYPE_CHECKING
from xml.etree import ElementTree as xml

from oracle.files import StrPath, write_text
from oracle.judge.result import Result

if TYPE_CHECKING:
    from oracle.judge.suite import Suite
    from oracle.sets.compare import Comparison

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_junit(result: Result, path: StrPath) -> None:
    suite = xml.Element("testsuite", name=f"oracle: {result.clip.name}")
    for check in result.checks:
        name, status, value, limit, place, detail = check.cells()
        case = xml.SubElement(suite, "testcase", classname="oracle", name=name)
        figures = "" if check.limit is None else f"value {value}, limit {limit}"
        message = "; ".join(part for part in (detail, figures, place) if part)
        if status == "FAIL":
            xml.SubElement(case, "failure", message=message).text = message
        elif status == "skip":
            xml.SubElement(case, "skipped", message=detail)
    xml.SubElement(suite, "system-out").text = result.table()
    _write(suite, path)


def write_suite(judged: "Suite", path: StrPath) -> None:
    """A test case for each clip."""
    suite = xml.Element("testsuite", name=f"oracle: {judged.folder.resolve().name}")
    for each in judged.cases:
        case = xml.SubElement(suite, "testcase", classname="oracle", name=each.name)
        if each.verdict != "pass":
            fault = xml.SubElement(case, "failure" if each.verdict == "fail" else "error", message=each.why)
            fault.text = each.why if each.result is None else each.result.table()
    _write(suite, path)


def write_comparison(comparison: "Comparison", path: StrPath) -> None:
    """A test case for each measure."""
    suite = xml.Element("testsuite", name=f"oracle: {comparison.folder.resolve().name}")
    outcomes = {"decode": ("FAIL" if comparison.broken else "pass", " ".join(comparison.broken))}
    outcomes |= {name: (finding.status, str(finding)) for name, finding in comparison.findings.items()}
    for name, (status, message) in outcomes.items():
        case = xml.SubElement(suite, "testcase", classname="oracle", name=name)
        if tag := {"FAIL": "failure", "unclear": "skipped"}.get(status):
            xml.SubElement(case, tag, message=message)
    xml.SubElement(suite, "system-out").text = comparison.table()
    _write(suite, path)


def write_junit_error(path: StrPath, name: str, message: str) -> None:
    """For a run that broke before there was a verdict, so that CI does not show an older one."""
    suite = xml.Element("testsuite", name=name)
    case = xml.SubElement(suite, "testcase", classname="oracle", name=name)
    xml.SubElement(case, "error", message=message.partition("\n")[0]).text = message
    _write(suite, path)


def _write(suite: xml.Element, path: StrPath) -> None:
    tags = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {count: str(len(suite.findall(tag))) for count, tag in tags.items()}
    root = xml.Element("testsuites")
    root.append(suite)
    xml.indent(root)
    text = _NOT_XML.sub("\ufffd", xml.tostring(root, encoding="unicode"))
    write_text(path, f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n')

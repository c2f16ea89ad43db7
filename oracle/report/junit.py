"""JUnit XML: a test case for each check."""

import re
from xml.etree import ElementTree as xml

from oracle.files import StrPath, write_text
from oracle.result import Result

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_junit(result: Result, path: StrPath) -> None:
    suite = xml.Element("testsuite", name=f"oracle: {result.clip.name}")
    for check in result.checks:
        name, status, value, limit, place, detail = check.cells()
        case = xml.SubElement(suite, "testcase", classname="oracle", name=name)
        message = "; ".join(filter(None, [detail, f"value {value}, limit {limit}", place]))
        if status == "FAIL":
            xml.SubElement(case, "failure", message=message).text = message
        elif status == "skip":
            xml.SubElement(case, "skipped", message=detail)
    xml.SubElement(suite, "system-out").text = result.table()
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

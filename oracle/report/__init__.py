"""Reports for people (HTML) and for CI (JUnit)."""

from oracle.report import junit as junit
from oracle.report import overviews as overviews
from oracle.report.junit import write_junit, write_junit_error
from oracle.report.page import write_html
from oracle.report.sections import Curves, Section, Table, Text, Videos

__all__ = ["Curves", "Section", "Table", "Text", "Videos", "write_html", "write_junit", "write_junit_error"]

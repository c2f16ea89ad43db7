"""Wan A14B as a `Family`. Each expert is a transformer of Wan's, and `boundary` says which one a sigma goes to."""

from workflows.models.protocol import Family
from workflows.models.wan.a14b.outline import A14BOutline
from workflows.models.wan.family import Wan


class A14B(A14BOutline, Wan):
    pass


FAMILY: Family = A14B()

"""Wan A14B I2V as a `Family`."""

from workflows.models.protocol import Family
from workflows.models.wan.a14b.i2v.outline import A14BI2VOutline
from workflows.models.wan.i2v.family import WanI2V


class A14BI2V(A14BI2VOutline, WanI2V):
    pass


FAMILY: Family = A14BI2V()

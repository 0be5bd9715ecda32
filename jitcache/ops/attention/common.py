"""Rows that the attention operators' tables share."""

from typing import Annotated, Literal

from ..host.declaration import Result
from ..host.kinds import Dense, Factor, Feature, Positive, SecondResult, Tensor

MAX_DRAFTS = 64
DECODE_HEAD_DIMS = (*range(32, 257, 16), 512)

PerRequest = Annotated[Tensor, Dense("int32", "requests")]
PerHead = Annotated[Tensor, Dense("float32", "heads")]
CacheOrder = Literal["NHD", "HND"]
LogitScale = Annotated[float | Tensor, Factor()]
SoftCap = Annotated[float, Positive(), Feature("SoftCap")]
Sinks = Annotated[PerHead, Feature("Sinks")]
Stats = Annotated[bool | Tensor, SecondResult(), Feature("Stats")]


def attention_results(
    shape: tuple[int, ...], dtype: str, with_stats: object, *, as_lse: object = False
) -> list[Result]:
    out = Result("out", shape, dtype)
    stats = Result("stats", shape[:-1] if as_lse else (*shape[:-1], 2), "float32")
    return [out, stats] if with_stats else [out]

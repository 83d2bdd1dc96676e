"""How many CTAs a request gets. No choice here can change a result."""

import functools
from typing import NamedTuple

# A CTA reads this much with one round of loads, so a smaller slice saves nothing.
_BYTES_PER_ROUND = 32 << 10


class Gpu(NamedTuple):
    processors: int
    max_cluster: int  # 1 before sm_90
    shared_bytes: int  # the most that a CTA may take


class Shape(NamedTuple):
    """A team of CTAs shares each row, or `width` CTAs take as many of a draft's positions at once."""

    team: int
    width: int


@functools.lru_cache(maxsize=4096)
def choose_shape(gpu: Gpu, requests: int, positions: int, row_bytes: int, cluster: int | None = None) -> Shape:
    """The largest cluster that gives each CTA a processor of its own, unless `cluster` is given.

    Two CTAs on one processor read no faster than one, and a team pays for its cluster barriers.
    """
    most = cluster or max(1, min(gpu.max_cluster, gpu.processors // requests))
    if positions > 1:
        return Shape(1, min(most, positions))
    team = 1
    while 2 * team <= most and (cluster or team * _BYTES_PER_ROUND < row_bytes):
        team *= 2
    return Shape(team, 1)

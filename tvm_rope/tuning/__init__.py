"""Searches the hand schedules' knobs with MetaSchedule. `tuner.tune` is the entry."""

# The compiler imports TVM in a way that leaves the host program's exception hook alone.
from .. import compiler  # noqa: F401

"""Opening what was stored in format 1, that of release 0.1.0."""

from normkit.torch._format1 import graphs, pickles, state_dicts  # noqa: F401

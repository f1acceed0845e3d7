"""Opening a pickled `torch.fx.GraphModule` of format 1.

Its code builds the `Call` of that time. Unpickling traces the code again, into today's nodes.
"""

import sys
from typing import Any

from normkit import _call
from normkit.torch import _dispatch
from normkit.torch._description import INPUTS, Call, Settings


def _run_data(call: Call, sync_stats: bool) -> Any:
    return _dispatch.run_data(tuple(call.settings), call[:INPUTS], call.summary, sync_stats)


def _old_call(*fields: Any) -> Call:
    # The code passes it to two functions that now take other arguments.
    sys._getframe(1).f_globals.update(
        normkit_torch__dispatch_run=_dispatch.run_call, normkit_torch__dispatch_run_data=_run_data
    )
    mask, offsets = fields[5:7]
    mean, variance, counter, _, out, summary, _, per_step = fields[13:21]
    state = {"running_mean": mean, "running_var": variance, "num_batches_tracked": counter}
    settings = Settings(*fields[7:13])._replace(per_step=per_step)
    call = Call(*fields[:5], mask=mask, offsets=offsets, settings=settings, **state)  # type: ignore[misc]
    return call._replace(out=out, summary=summary)


vars(_call)["Call"] = _old_call

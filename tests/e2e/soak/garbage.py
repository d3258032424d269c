"""Runs `wakeline`. SIGUSR1 logs the types of its objects that became cyclic garbage since the last signal."""

import gc
import json
import signal
import types

from wakeline.cli.main import main


def _get_type_name(instance):
    kind = instance if isinstance(instance, types.FunctionType) else type(instance)
    return f"{kind.__module__}.{kind.__qualname__}"


def _report(*_):
    gc.collect()
    names = {name for name in map(_get_type_name, gc.garbage) if name.startswith("wakeline.")}
    print("garbage:", json.dumps(sorted(names)), flush=True)
    gc.set_debug(0)
    gc.garbage.clear()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, _report)
    main()

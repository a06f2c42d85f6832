"""A script that calls the helpers before any group exists, and must load neither torch nor NumPy."""

import sys

from lightning_distinit import (
    Layout,
    all_gather,
    barrier,
    broadcast,
    gather,
    get_rank,
    get_world_size,
    is_distributed,
    is_main,
    main_only,
)

layout = Layout({"data": -1})
print(get_rank(), get_world_size(), is_main(), is_distributed(), main_only(abs)(-5), layout.ranks("data"))
for call in (barrier, lambda: broadcast(1), lambda: all_gather(2), lambda: gather(3)):
    try:
        print(call())
    except RuntimeError as error:
        print(error)
assert not {"torch", "numpy"} & set(sys.modules)

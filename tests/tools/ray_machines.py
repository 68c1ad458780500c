"""Runs a driver on two Ray nodes: `ray_machines.py PYTHONPATH PYTHONPATH DRIVER...`, with one path for each node."""

import os
import socket
import subprocess
import sys

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray probes outside addresses: see test_ray.py"

from ray.cluster_utils import Cluster  # noqa: E402

drivers = dict(os.environ)
for name in [name for name in os.environ if name.startswith("FSDP_COMPAT_")]:
    del os.environ[name]  # another machine does not have the driver's variables
cluster = Cluster()
for path in sys.argv[1:3]:
    os.environ["PYTHONPATH"] = path
    cluster.add_node(num_cpus=1, resources={"card": 1}, object_store_memory=80 * 2**20, include_dashboard=False)
code = subprocess.call([sys.executable, *sys.argv[3:]], env=drivers | {"RAY_ADDRESS": cluster.address})
os._exit(code)  # the nodes end with the namespace of processes

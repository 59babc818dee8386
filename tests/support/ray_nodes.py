"""A Ray cluster on loopback, whose nodes have one CPU each: `python -m tests.support.ray_nodes`.

It prints the head's address, and then answers each line that it reads: "add" starts a node, and a
number kills that node's processes. The cluster ends with its input.
"""

import sys

from vlm.batch.runners.cluster import _no_dashboard_process


def main():
    from ray.cluster_utils import Cluster

    with _no_dashboard_process():
        cluster = Cluster()
        nodes = [
            cluster.add_node(include_dashboard=False, no_monitor=True, include_log_monitor=False)
        ]
    print(cluster.address, flush=True)
    for line in sys.stdin:
        if line.strip() == "add":
            nodes.append(cluster.add_node())
        else:
            nodes[int(line)].kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        print("done", flush=True)


if __name__ == "__main__":
    main()

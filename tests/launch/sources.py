"""The variables and files of launchers that can't run here, as their sources describe them."""

import ctypes
from ctypes import c_char, c_int, c_size_t

_TABLES = ("profile", "command", "rank", "node", "nic")


class Header(ctypes.Structure):
    """Version 1 of pals_header_t. Version 5 adds three offsets at the end."""

    _fields_ = (
        ("version", c_int),
        ("total_size", c_size_t),
        *(
            (f"{table}_{field}", kind)
            for table in _TABLES
            for field, kind in (("size", c_size_t), ("offset", c_size_t), ("count", c_int))
        ),
    )


class Node(ctypes.Structure):
    _fields_ = (("id", c_int), ("host", c_char * 64))


def apinfo(hosts, nodes, version=5):
    """The file of a PALS application. ``nodes`` gives each rank's position in ``hosts``."""
    ranks = b"".join(bytes((c_int * 3)(nodes[:rank].count(node), 0, node)) for rank, node in enumerate(nodes))
    names = b"".join(bytes(Node(-1, host.encode())) for host in hosts)
    rest_of_header = bytes(3 * ctypes.sizeof(c_size_t) if version == 5 else 0)
    start = ctypes.sizeof(Header) + len(rest_of_header)
    header = Header(version, start + len(ranks) + len(names))
    header.rank_size, header.rank_offset, header.rank_count = 12, start, len(nodes)
    header.node_size, header.node_offset = ctypes.sizeof(Node), start + len(ranks)
    header.node_count = len(hosts)
    return bytes(header) + rest_of_header + ranks + names


def pals(rank, **more):
    return {"PALS_RANKID": rank, "PALS_APID": "0d5c7e1a-5b1f-4c57", "PALS_APINFO": "/absent/apinfo"} | more


def jsrun(rank, nodes):
    """Two tasks on each node."""
    own = {"RANK": rank, "SIZE": 2 * nodes, "LOCAL_RANK": rank % 2, "LOCAL_SIZE": 2}
    job = {"LSB_JOBID": 77, "PMIX_NAMESPACE": 1, "PMIX_RANK": rank}
    return {f"JSM_NAMESPACE_{name}": value for name, value in own.items()} | job


def aws_batch(index, nodes, address, main=0):
    """The main node is not told its own address."""
    own = {"NODE_INDEX": index, "NUM_NODES": nodes, "MAIN_NODE_INDEX": main}
    if index != main:
        own["MAIN_NODE_PRIVATE_IPV4_ADDRESS"] = address
    return {f"AWS_BATCH_JOB_{name}": value for name, value in own.items()}


def volcano(node, nodes, port):
    """A pod of Volcano's pytorch plugin, after the user's ``export NODE_RANK=$RANK``."""
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {"RANK": node, "WORLD_SIZE": nodes, "NODE_RANK": node} | address


def mpirun_per_node(node, nodes, port):
    """``mpirun -N 1`` with a wrapper that exports the MPI rank as ``NODE_RANK``."""
    world = {"RANK": node, "SIZE": nodes, "LOCAL_RANK": 0, "LOCAL_SIZE": 1}
    shared = {"PMIX_RANK": node, "PMIX_NAMESPACE": port, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in world.items()} | shared | {"NODE_RANK": node}


def enroot(port):
    """A step of one task, with what enroot's hook for PyTorch images adds."""
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_NTASKS": 1}
    added = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return step | added | {"SLURM_PROCID": 0, "SLURM_LOCALID": 0}

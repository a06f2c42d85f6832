from lightning_distinit.launch import Launch
from lightning_distinit.report import RankReport, merged_notices, table


def table_of(reports, nodes):
    launch = Launch("slurm", 0, len(reports), num_nodes=nodes, main_address="gpu000", main_port=12345)
    return table(launch, "nccl", reports).splitlines()


def test_a_small_job_has_a_row_per_rank():
    reports = [
        RankReport("gpu000", "cuda:0", "0-15", 16, 128),
        RankReport("gpu001", "cuda:0", "0-15", 16, 128),
    ]
    assert table_of(reports, 2) == [
        "lightning-distinit: launcher slurm, 2 ranks on 2 nodes, address gpu000:12345, backend nccl,"
        " L2 fetch 128 B",
        "  rank  host    device  CPUs  threads",
        "  0     gpu000  cuda:0  0-15  16",
        "  1     gpu001  cuda:0  0-15  16",
    ]


def test_a_large_job_groups_like_ranks_so_that_the_odd_one_stands_out():
    reports = [
        RankReport(f"gpu{r // 8:03}", f"cuda:{r % 8}", f"{r % 8 * 2}-{r % 8 * 2 + 1}", 2) for r in range(1024)
    ]
    reports[777] = RankReport("gpu097", "cuda:1", "5", 1)
    lines = table_of(reports, 128)
    assert len(lines) == 11
    assert lines[2].split() == ["0,8,...,1016", "(128)", "gpu000", "and", "127", "more", "cuda:0", "0-1", "2"]
    assert lines[-1].split() == ["777", "gpu097", "cuda:1", "5", "1"]


def test_a_large_job_with_no_pattern_still_fits_a_screen():
    cpus = [",".join(map(str, range(rank, rank + 200, 2))) for rank in range(1024)]
    lines = table_of([RankReport("h" * 200, "cuda:0", text, 1) for text in cpus], 128)
    assert len(lines) < 30
    assert max(map(len, lines)) <= 110
    assert lines[-1] == "  and 1000 more ranks, placed in 1000 other ways"


def test_notices_are_said_once_with_whom_they_concern():
    reports = [
        RankReport("a", "cpu", "", 1, notices=notices) for notices in (["x"], ["x", "y"], ["x", "y", "z"])
    ]
    assert list(merged_notices(reports).values()) == ["x", "rank 1 and 1 more: y", "rank 2: z"]

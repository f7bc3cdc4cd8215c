from tests.partitioner.conftest import end_rank_processes, select_both_executors  # noqa: F401

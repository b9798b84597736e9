"""A job of 4,096 ranks, as threads with real sockets. CI plays one of 512."""

from helpers import BIN, run


def test_4096_ranks_stay_within_1024_open_files():
    assert "All tests passed" in run(BIN / "shardkeep_comm_tests", "[.]", timeout=3600).stdout

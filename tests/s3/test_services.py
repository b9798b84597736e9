"""Where Amazon, R2 and Google differ from MinIO. The proxy plays their part."""

import pytest
from states import on, state_of, version_at

import shardkeep as sk
from tools.s3_proxy import BegunLastWins


def test_a_save_that_loses_to_one_begun_later_leaves_that_whole(folder, proxy, through):
    amazon = BegunLastWins()
    # The rival comes and goes after the upload has begun, and before there is a ticket to retire.
    rival = on("put", ".pending", lambda _: sk.save(state_of(3), through("c")), times=1)
    proxy.rule = lambda exchange: rival(exchange) or amazon(exchange)
    with pytest.raises(sk.StorageError, match="another job"):
        sk.save(state_of(2), through("c"), overwrite=True)
    assert version_at(folder / "c") == 3
    assert len(folder.names()) == 2

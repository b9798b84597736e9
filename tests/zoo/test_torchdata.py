"""torchdata's StatefulDataLoader: in a ResumableLoader, in a PerRank, and by itself."""

import warnings

import pytest
import torch
import torch.distributed as dist
from loading import epoch_of, in_order, job_of, loaders_of, order_of, take
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create:UserWarning", "ignore:.*use of fork:DeprecationWarning"
)
KINDS = StatefulDataLoader, StatefulDistributedSampler
WORKERS = [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_the_same_ranks_go_on_exactly(workers):
    options = {"kinds": KINDS, "batch_size": 3, **workers}
    epochs = [epoch_of(2, 17, epoch, **options) for epoch in range(2)]
    for steps in 1, len(epochs[0]):
        job = job_of(2, 17, **options)
        assert take(job, steps) == epochs[0][:steps]
        job = job_of(2, 17, job[0].state_dict(), **options)
        assert take(job) == epochs[0][steps:]
        assert take(job) == epochs[1]


@pytest.mark.quick
@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_two_resizes_in_an_epoch(workers):
    seen, state = [], None
    for ranks, size, steps in (3, 2, 2), (1, 5, 1), (2, 3, None):
        job = job_of(ranks, 41, state, kinds=KINDS, batch_size=size, **workers)
        seen += in_order(take(job, steps))
        state = job[0].state_dict()
    assert seen == order_of(41)


class Stream(data.IterableDataset):
    """A rank's numbers. Its state has another form once it has begun."""

    def __init__(self, rank):
        self.rank, self.state = rank, {"fresh": True}

    def __iter__(self):
        for number in range(self.state.get("next", self.rank), 40, 4):
            self.state = {"next": number + 4, "last": torch.tensor(number)}
            yield number

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Counted(list):
    def state_dict(self):
        return {}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("dataset", "reason"), [(Stream(0), "an iterable dataset"), (Counted([0]), "has a state")]
)
def test_a_dataset_with_a_state_cannot_be_wrapped(dataset, reason):
    with pytest.raises(sk.UnsupportedError, match=reason):
        sk.ResumableLoader(StatefulDataLoader(dataset))


def own_loader(kind):
    if kind == "stream":
        return StatefulDataLoader(Stream(dist.get_rank()), batch_size=2)
    options = {"kinds": KINDS, "batch_size": 2, "num_workers": int(kind == "workers")}
    return loaders_of(dist.get_world_size(), 40, **options)[dist.get_rank()]


def resume_on_the_same_ranks(path, kind, per_rank):
    # Ignore the packages' own warnings, and Shardkeep's about values that differ outside a PerRank.
    warnings.simplefilter("ignore")
    first, second = own_loader(kind), own_loader(kind)
    wrap = sk.PerRank if per_rank else lambda loader: loader
    batches = iter(first)
    take([batches], 2)
    sk.save({"loader": wrap(first), "weight": torch.ones(2)}, path)
    sk.load({"loader": wrap(second)}, path)
    rest = take([batches])
    assert len(rest) == 3
    assert take([second]) == rest


def be_refused(path, kind, per_rank):
    warnings.simplefilter("ignore")
    loader = own_loader(kind)
    state = {"loader": sk.PerRank(loader) if per_rank else loader, "weight": torch.zeros(2)}
    advice = "on_resize" if per_rank else "4 ranks.*ResumableLoader"
    with pytest.raises(sk.MismatchError, match=f"'loader'.*{advice}") as caught:
        sk.load(state, path)
    assert not caught.value.state_modified
    assert state["weight"].tolist() == [0, 0]
    sk.load(state, path, drop="loader")
    assert state["weight"].tolist() == [1, 1]
    assert take([loader]) == take([own_loader(kind)])


@pytest.mark.parametrize("per_rank", [False, True])
@pytest.mark.parametrize(
    "kind", [pytest.param("sampler", marks=pytest.mark.quick), "workers", "stream"]
)
def test_without_the_wrapper_only_the_same_ranks_resume(jobs, path, kind, per_rank):
    jobs(4).run(resume_on_the_same_ranks, path, kind, per_rank)
    jobs(3).run(be_refused, path, kind, per_rank)


def keep_own_stream(path):
    warnings.simplefilter("ignore")
    loader = own_loader("stream")
    sk.load({"loader": sk.PerRank(loader, on_resize="keep")}, path)
    return in_order(take([loader], 1))


def test_a_per_rank_decides_for_its_loader(jobs, path):
    jobs(4).run(resume_on_the_same_ranks, path, "stream", True)
    assert jobs(3).run(keep_own_stream, path) == [[16, 20], [17, 21], [18, 22]]

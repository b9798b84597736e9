"""ResumableLoader, with torch's own loader and sampler as the oracle."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from checks import run_program, warns_on_rank_0
from helpers import snippets
from loading import epoch_of, in_order, job_of, loaders_of, order_of, take
from torch.utils import data

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create:UserWarning", "ignore:.*use of fork:DeprecationWarning"
)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize(("batch_size", "drop_last"), [(None, False), (3, False), (3, True)])
def test_the_same_ranks_go_on_exactly_from_every_step(shuffle, trim, batch_size, drop_last):
    options = {"shuffle": shuffle, "trim": trim, "batch_size": batch_size, "drop_last": drop_last}
    for samples in 1, 24, 29:
        epochs = [epoch_of(4, samples, epoch, **options) for epoch in range(3)]
        for steps in range(len(epochs[1]) + 1):
            job = job_of(4, samples, **options)
            assert len(job[0]) == len(epochs[0])
            assert take(job) == epochs[0]
            assert take(job, steps) == epochs[1][:steps]
            job = job_of(4, samples, job[0].state_dict(), **options)
            assert job[0].epoch == 1
            assert take(job) == epochs[1][steps:]
            job = job_of(4, samples, job[0].state_dict(), **options)
            assert job[0].epoch == 2
            assert take(job) == epochs[2]


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_resizes_change_only_the_end_of_an_epoch(trim, drop_last):
    chance = random.Random(0)
    for _ in range(50):
        samples, shuffle = chance.randint(1, 90), chance.random() < 0.8
        options = {"shuffle": shuffle, "trim": trim, "drop_last": drop_last}
        seen, state, epoch = [], None, 0
        while epoch == 0:
            ranks, size = chance.randint(1, 5), chance.randint(1, 4)
            job = job_of(ranks, samples, state, batch_size=size, **options)
            seen += in_order(take(job, chance.randint(0, 4)))
            state, epoch = chance.choice(job).state_dict(), job[0].epoch
        order = order_of(samples, shuffle=shuffle)
        assert seen == list(itertools.islice(itertools.cycle(order), len(seen)))
        assert len(seen) - samples < (1 if trim else 5)
        assert samples - len(seen) < (20 if drop_last else 5 if trim else 1)


def test_padding_is_from_the_start_of_the_order():
    job = job_of(4, 12, batch_size=2, shuffle=False)
    take(job, 1)
    job = job_of(3, 12, job[0].state_dict(), batch_size=2, shuffle=False)
    assert take(job) == [([8, 11], [9, 0], [10, 1])]


@pytest.mark.parametrize("persistent", [False, True])
def test_prefetched_batches_do_not_count(persistent):
    options = {"num_workers": 2, "prefetch_factor": 4, "persistent_workers": persistent}
    job = job_of(2, 42, batch_size=3, **options)
    seen = in_order(take(job, 2))
    job = job_of(1, 42, job[0].state_dict(), batch_size=4, **options)
    assert seen + in_order(take(job, 1) + take(job)) == order_of(42)
    assert in_order(take(job)) == order_of(42, epoch=1)


def test_a_batch_sampler_of_torch():
    batches = data.BatchSampler(data.DistributedSampler(range(9), 1, 0, seed=3), 2, False)
    job = [sk.ResumableLoader(data.DataLoader(range(9), batch_sampler=batches))]
    seen = in_order(take(job, 2))
    assert seen + in_order(take(job_of(1, 9, job[0].state_dict()))) == order_of(9)


def test_set_epoch_starts_another_epoch_and_keeps_the_place_in_this_one():
    (plain,) = loaders_of(1, 9)
    job = [sk.ResumableLoader(plain)]
    take(job, 2)
    plain.sampler.set_epoch(0)
    assert in_order(take(job, 2)) == order_of(9)[2:4]
    plain.sampler.set_epoch(5)
    assert in_order(take(job_of(1, 9, job[0].state_dict()))) == order_of(9, epoch=5)
    assert in_order(take(job)) == order_of(9, epoch=5)


def test_a_loop_that_starts_again_at_epoch_0_is_refused():
    job = job_of(1, 9)
    take(job)
    (plain,) = loaders_of(1, 9)
    loader = sk.ResumableLoader(plain)
    loader.load_state_dict(job[0].state_dict())
    plain.sampler.set_epoch(0)
    with pytest.raises(sk.ArgumentError, match="has resumed in epoch 1"):
        next(iter(loader))


def test_an_iteration_follows_a_load():
    (loader,) = job_of(1, 6, shuffle=False)
    seen = []
    for batch in loader:
        seen.append(batch.item())
        if len(seen) == 2:
            state = loader.state_dict()
        if len(seen) == 4:
            loader.load_state_dict(state)
    assert seen == [0, 1, 2, 3, 2, 3, 4, 5]


class Noise(data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.rand(())


def noise(**options):
    sampler = data.DistributedSampler(Noise(), 1, 0)
    return sk.ResumableLoader(data.DataLoader(Noise(), sampler=sampler, **options))


def test_workers_draw_new_numbers_after_a_resume_and_in_each_epoch():
    torch.manual_seed(0)
    first, second = noise(num_workers=1), noise(num_workers=1)
    drawn = take([first], 3)
    second.load_state_dict(first.state_dict())
    assert len(set(in_order(drawn + take([second]) + take([second])))) == 12


def test_a_resume_leaves_random_numbers_as_they_were(path):
    torch.manual_seed(0)
    first, second = noise(), noise()
    batches = iter(first)
    next(batches)
    sk.save({"loader": first, "rng": sk.RngState()}, path)
    wanted = take([batches]) + take([first])
    sk.load({"loader": second, "rng": sk.RngState()}, path)
    assert take([second]) + take([second]) == wanted


@pytest.mark.parametrize("change", [{"samples": 10}, {"seed": 4}, {"shuffle": False}], ids=str)
def test_another_order_loads_only_between_epochs(path, change):
    job, changed = job_of(1, 9), {"samples": 9} | change
    (other,) = job_of(1, **changed)
    take(job, 2)
    sk.save({"loader": job[0]}, path)
    with pytest.raises(sk.MismatchError, match=r"'loader'.*repeated and skipped"):
        sk.load({"loader": other}, path)
    take(job)
    sk.save({"loader": job[0]}, path, overwrite=True)
    sk.load({"loader": other}, path)
    assert in_order(take([other])) == order_of(epoch=1, **changed)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


class Backwards(data.DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (data.DataLoader(Stream()), "an iterable dataset"),
        (data.DataLoader(range(4), shuffle=True), "RandomSampler"),
        (data.DataLoader(range(4), sampler=Backwards(range(4), 1, 0)), "Backwards"),
        (data.DataLoader(range(4), batch_sampler=[[0], [1, 2]]), "makes batches in its own way"),
        (loaders_of(1, 4, num_workers=1, in_order=False)[0], "in_order"),
    ],
)
def test_what_has_no_position_is_refused(loader, reason):
    with pytest.raises(sk.UnsupportedError, match=reason):
        sk.ResumableLoader(loader)


def own_loader():
    return job_of(dist.get_world_size(), 60, batch_size=3)[dist.get_rank()]


def save_after_two_steps(path):
    loader = own_loader()
    taken = take([loader], 2)
    sk.save({"loader": loader}, path)
    return [batch for (batch,) in taken]


def load_and_finish(path):
    loader = own_loader()
    sk.load({"loader": loader}, path)
    return [batch for (batch,) in take([loader])]


def test_four_ranks_to_three(jobs, path):
    taken = jobs(4).run(save_after_two_steps, path), jobs(3).run(load_and_finish, path)
    assert in_order(step for by_rank in taken for step in zip(*by_rank, strict=True)) == order_of(
        60
    )


def save_at_different_steps(path):
    loader = own_loader()
    take([loader], dist.get_rank())
    with warns_on_rank_0("loader.position"):
        sk.save({"loader": loader}, path)


def test_positions_that_differed_are_refused_on_other_ranks(jobs, path):
    jobs(3).run(save_at_different_steps, path)
    assert [len(batches) for batches in jobs(3).run(load_and_finish, path)] == [7, 6, 5]
    with pytest.raises(sk.Error, match=r"loader\.position"):
        sk.load({"loader": job_of(1, 60)[0]}, path)


def test_the_program_in_the_docs(tmp_path, monkeypatch):
    """The first job stops after 14 steps, of which it has saved 10."""
    monkeypatch.chdir(tmp_path)
    (program,) = snippets("docs/data-loaders.md", "python")
    watched = program.replace(
        "            step += 1\n",
        "            step += 1\n"
        "            with open(f'seen-{dist.get_world_size()}-{dist.get_rank()}', 'a') as log:\n"
        "                print(*batch.int().flatten().tolist(), file=log)\n"
        "            if step == int(sys.argv[1]):\n"
        "                run.close()\n"
        "                dist.destroy_process_group()\n"
        "                sys.exit()\n",
    )
    seen = []
    for ranks, stop, kept in (2, 14, 10), (1, 0, None):
        run_program(tmp_path, watched, stop, ranks=ranks)
        logs = [log.read_text().splitlines() for log in sorted(tmp_path.glob(f"seen-{ranks}-*"))]
        batches = [[list(map(int, line.split())) for line in log[:kept]] for log in logs]
        seen += in_order(zip(*batches, strict=True))
    assert seen == order_of(120, seed=7) + order_of(120, epoch=1, seed=7)

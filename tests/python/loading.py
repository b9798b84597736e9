"""What the tests of data loaders share. One process plays all the ranks of a job."""

import itertools

import torch
from torch.utils.data import DataLoader, DistributedSampler

import shardkeep as sk


def loaders_of(
    ranks,
    samples,
    *,
    kinds=(DataLoader, DistributedSampler),
    shuffle=True,
    seed=3,
    trim=False,
    **options,
):
    """A loader for each rank, of a dataset whose samples are their own numbers."""
    data = range(samples)
    samplers = [kinds[1](data, ranks, rank, shuffle, seed, trim) for rank in range(ranks)]
    return [kinds[0](data, sampler=sampler, **options) for sampler in samplers]


def job_of(ranks, samples, state=None, **options):
    job = [sk.ResumableLoader(loader) for loader in loaders_of(ranks, samples, **options)]
    for loader in job if state else []:
        loader.load_state_dict(state)
    return job


def take(job, steps=None):
    """By step and rank, the batches of the rest of the epoch, or of so many steps."""
    taken = [
        [torch.as_tensor(batch).reshape(-1).tolist() for batch in itertools.islice(loader, steps)]
        for loader in job
    ]
    return list(zip(*taken, strict=True))


def in_order(steps):
    """The samples as they were dealt. The batches of a step must be equally long."""
    return [sample for step in steps for turn in zip(*step, strict=True) for sample in turn]


def epoch_of(ranks, samples, epoch, **options):
    """What `take` gives for loaders that Shardkeep has not wrapped."""
    loaders = loaders_of(ranks, samples, **options)
    for loader in loaders:
        loader.sampler.set_epoch(epoch)
    return take(loaders)


def order_of(samples, epoch=0, **options):
    return in_order(epoch_of(1, samples, epoch, **options))

"""A reader of Shardkeep checkpoints, written from docs/format.md and the schemas alone.

It shares no code with the library, so the tests that use it show that the page is complete. It
reads whole files into memory and checks every checksum.
"""

import itertools
import math
import struct
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest as checksum
from xxhash import xxh3_128_intdigest

TENSOR, VALUE, PER_RANK, ALIAS = range(4)
REPLICATE, SHARD = range(2)

NAMES_BY_WIDTH = {
    1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2 bits1x8 bits2x4 bits4x2 bits8 "
    + " ".join(f"uint{bits} int{bits}" for bits in range(1, 8)),
    2: "uint16 int16 float16 bfloat16 bits16",
    4: "uint32 int32 float32 complex32 bcomplex32",
    8: "uint64 int64 float64 complex64",
    16: "complex128",
}
WIDTHS = {name: width for width, names in NAMES_BY_WIDTH.items() for name in names.split()}


class FormatError(Exception):
    pass


def require(condition, what):
    if not condition:
        raise FormatError(what)


@dataclass(frozen=True)
class Tensor:
    """A tensor's bits, in row-major order."""

    dtype: str
    shape: tuple
    data: bytes

    @classmethod
    def of(cls, array):
        return cls(array.dtype.name, array.shape, array.tobytes())

    def __repr__(self):
        return f"Tensor({self.dtype}, {self.shape}, checksum {checksum(self.data):016x})"


def varint(data, at):
    value = 0
    for count in itertools.count():
        value |= (data[at + count] & 0x7F) << (7 * count)
        if data[at + count] < 0x80:
            return value, at + count + 1


def zigzag(number):
    return (number >> 1) ^ -(number & 1)


class Message:
    """A protobuf message, whose fields are asked for by number."""

    def __init__(self, data):
        self.fields = defaultdict(list)
        at = 0
        while at < len(data):
            tag, at = varint(data, at)
            if tag & 7 == 0:
                value, at = varint(data, at)
            else:
                size, at = varint(data, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
                value, at = data[at : at + size], at + size
            self.fields[tag >> 3].append(value)
        require(at == len(data), "a message is cut short")

    def all(self, field):
        return self.fields.get(field, [])

    def number(self, field):
        return (self.all(field) or [0])[-1]

    def bytes(self, field):
        return (self.all(field) or [b""])[-1]

    def fixed(self, field):
        return int.from_bytes(self.bytes(field), "little")

    def message(self, field):
        return Message(self.bytes(field))

    def messages(self, field):
        return [Message(data) for data in self.all(field)]

    def numbers(self, field):
        data, at, numbers = b"".join(self.all(field)), 0, []
        while at < len(data):
            number, at = varint(data, at)
            numbers.append(number)
        return numbers

    def fixeds(self, field):
        return [number for (number,) in struct.iter_unpack("<Q", b"".join(self.all(field)))]

    def oneof(self):
        """The number and value of the only field."""
        ((field, values),) = self.fields.items()
        return field, values[-1]


def plain_value(data):
    if not data:
        return None
    field, value = Message(data).oneof()
    if field <= 6:
        decoders = (bool, zigzag, int, lambda b: struct.unpack("<d", b)[0], bytes.decode, bytes)
        return decoders[field - 1](value)
    items = [plain_value(item) for item in Message(value).all(1)]
    if field == 10:
        return {"type": items[0], "parts": items[1:]}
    if field == 9:
        return dict(zip(items[::2], items[1::2], strict=True))
    return items if field == 7 else tuple(items)


class Entry:
    def __init__(self, message):
        self.path = [self.step(*key.oneof()) for key in message.messages(1)]
        self.kind = message.number(2)
        self.dtype = message.bytes(3).decode()
        self.shape = tuple(message.numbers(4))
        self.copies, self.target, self.first_replica, self.cuts, self.cut_dim = (
            message.number(field) for field in range(5, 10)
        )

    @staticmethod
    def step(field, value):
        """The type of a container, and a key or position in it."""
        if field <= 2:
            return dict, value.decode() if field == 1 else zigzag(value)
        return list if field == 3 else tuple, value


def tree(leaves):
    """Builds the containers that (path, leaf) pairs call for."""
    if not leaves[0][0]:
        ((_, leaf),) = leaves
        return leaf
    groups = defaultdict(list)
    for (step, *rest), leaf in leaves:
        groups[step].append((rest, leaf))
    (container,) = {container for container, _ in groups}
    children = {key: tree(group) for (_, key), group in groups.items()}
    return children if container is dict else container(children[i] for i in range(len(children)))


def chunk(indices, k, i):
    size = -(-len(indices) // k)
    return indices[i * size : (i + 1) * size]


def runs(indices):
    groups = (list(g) for _, g in itertools.groupby(enumerate(indices), lambda p: p[1] - p[0]))
    return [range(group[0][1], group[-1][1] + 1) for group in groups]


def take_box(offsets, extents, dims):
    """A box, as a range for each dimension, from iterators over two columns."""
    starts = itertools.islice(offsets, dims)
    return tuple(range(start, start + next(extents)) for start in starts)


def mesh_pieces(entry, mesh, placements):
    grid = mesh.numbers(1)
    ranks = mesh.numbers(2) or range(math.prod(grid))
    for rank, coordinate in zip(ranks, itertools.product(*map(range, grid)), strict=True):
        indices = [range(size) for size in entry.shape]
        replicas, replica = 1, 0
        for placement, n, c in zip(placements, grid, coordinate, strict=True):
            if placement.number(1) == SHARD:
                dim, split = placement.number(2), placement.number(3)
                splits = [chunk(indices[dim], split, i) for i in range(split)]
                indices[dim] = [index for part in splits for index in chunk(part, n, c)]
            else:
                replicas, replica = replicas * n, replica * n + c
        part = (replica - entry.first_replica) % replicas
        if part >= entry.cuts:
            continue
        for box in map(list, itertools.product(*map(runs, indices))):
            if entry.cuts > 1:
                box[entry.cut_dim] = chunk(box[entry.cut_dim], entry.cuts, part)
            if all(box):
                yield rank, tuple(box)


def hash_of(data):
    size = 256 << 10
    parts = [xxh3_128_intdigest(data[at : at + size], seed=at) for at in range(0, len(data), size)]
    return [sum(part >> shift for part in parts) % 2**64 for shift in (0, 64)]


def read_shard(path, save_id, rank, size, data_size, footer_checksum):
    """Checks a whole file. Returns its records, as {(entry, part, box): bytes}."""
    file = path.read_bytes()
    require(len(file) == size and file.endswith(b"SHRDKEEP"), "the size or the last letters")
    footer_at = size - 16 - int.from_bytes(file[-16:-8], "little")
    require(checksum(file[footer_at:]) == footer_checksum, "the footer's checksum")
    footer = Message(file[footer_at:-16])
    require((footer.fixed(1), footer.number(2)) == (save_id, rank), "the footer's identity")

    at = data_size
    pages = {4: [], 5: []}
    for field, found in pages.items():
        for location in footer.messages(field):
            require(location.number(1) == at, "a page's offset")
            page = file[at : at + location.number(2)]
            require(checksum(page) == location.fixed(3), "a page's checksum")
            found.append((location.number(4), Message(page)))
            at += len(page)
    require(at == footer_at, "the pages do not reach the footer")

    expected = []
    for first, page in pages[5]:
        require(first == len(expected), "a checksum page's first block")
        expected += page.fixeds(1)
    data, block = file[:data_size], footer.number(3)
    actual = [checksum(data[at : at + block]) for at in range(0, data_size, block)]
    require(actual == expected, "a block's checksum")

    records, padding = {}, bytearray(data)
    for first, page in pages[4]:
        offsets, extents = iter(page.numbers(6)), iter(page.numbers(7))
        hashes = page.fixeds(8)
        for entry, part, at, length, dims in zip(*map(page.numbers, range(1, 6)), strict=True):
            require(entry >= first and at % 64 == 0 and at + length <= data_size, "a record")
            records[entry, part, take_box(offsets, extents, dims)] = data[at : at + length]
            padding[at : at + length] = bytes(length)
            if hashes:
                stored, hashes = hashes[:2], hashes[2:]
                require(stored == hash_of(data[at : at + length]), "a record's hash")
    require(padding.count(0) == data_size, "the bytes between records")
    return records


class Checkpoint:
    def __init__(self, folder):
        data = (Path(folder) / "index.pb").read_bytes()
        require(data[-9:] == struct.pack("<BQ", 0x79, checksum(data[:-9])), "the index's checksum")
        index = Message(data)
        require(
            index.number(1) in (1, 2) and not index.all(2), "the format is newer than this reader"
        )

        catalog = index.message(4)
        self.world_size = catalog.number(1)
        self.entries = [Entry(message) for message in catalog.messages(2)]
        self.copies, self.layouts, self.meshes = map(catalog.messages, (3, 4, 5))

        record = index.message(6)
        self.step, self.sequence = record.number(1), record.number(5)

        save_id, table = index.fixed(3), index.message(5)
        self.names, self.files = [], {}
        origins = table.fixeds(6) if index.number(1) == 2 else [0] * len(table.numbers(1))
        shifts = [n >> 1 ^ -(n & 1) for n in table.numbers(10)] or [0] * len(origins)
        for origin, shift, rank, first, *row in zip(
            origins, shifts, *map(table.numbers, range(1, 5)), table.fixeds(5), strict=True
        ):
            self.names.append(f"{save_id:016x}-{rank:05}-{first}.shard")
            path = Path(folder) / self.names[-1]
            records = read_shard(path, origin or save_id, rank, *row).items()
            self.files[rank, first] = {(e + shift, *rest): data for (e, *rest), data in records}

    def record(self, rank, number, part=0, box=()):
        key = number, part, box
        file = max(file for file, own in self.files.items() if file[0] == rank and key in own)
        return self.files[file][key]

    def pieces(self, number, rank=None):
        """The (rank, box) pairs of the copy that `rank` is part of, or else of the first."""
        entry = self.entries[number]
        listed = self.copies[entry.copies]
        whole = tuple(map(range, entry.shape))
        copies = [([owner], [(owner, whole)] if all(whole) else []) for owner in listed.numbers(1)]
        for position in listed.numbers(2):
            field, data = self.layouts[position].oneof()
            layout = Message(data)
            if field == 1:
                mesh = self.meshes[layout.number(1)]
                members = mesh.numbers(2) or range(math.prod(mesh.numbers(1)))
                pieces = list(mesh_pieces(entry, mesh, layout.messages(2)))
            else:
                members = layout.numbers(2)
                offsets, extents = iter(layout.numbers(3)), iter(layout.numbers(4))
                pieces = [(owner, take_box(offsets, extents, len(whole))) for owner in members]
            copies.append((members, pieces))
        return min(copies, key=lambda copy: (rank not in copy[0], min(copy[0], default=0)))[1]

    def tensor(self, number, rank):
        entry = self.entries[number]
        whole = np.zeros((*entry.shape, WIDTHS[entry.dtype]), np.uint8)
        covered = np.zeros(entry.shape, np.uint8)
        for owner, box in self.pieces(number, rank):
            where = tuple(slice(indices.start, indices.stop) for indices in box)
            data = np.frombuffer(self.record(owner, number, box=box), np.uint8)
            whole[where] = data.reshape(whole[where].shape)
            covered[where] += 1
        require((covered == 1).all(), "the pieces do not tile the tensor")
        return Tensor(entry.dtype, entry.shape, whole.tobytes())

    def subtree(self, number, rank):
        leaves = []
        for k, entry in enumerate(map(Entry, Message(self.record(rank, number)).messages(2))):
            if entry.kind == ALIAS:
                leaf = leaves[entry.target][1]
            elif entry.kind == TENSOR:
                leaf = Tensor(entry.dtype, entry.shape, self.record(rank, number, k + 1))
            else:
                leaf = plain_value(self.record(rank, number, k + 1))
            leaves.append((entry.path, leaf))
        return tree(leaves)

    def state(self, rank=None):
        """The state tree as `rank` would load it, but with whole tensors.

        Tied tensors are one object. A per-rank entry is a list of (key, subtree), in rank order.
        """
        leaves = []
        for number, entry in enumerate(self.entries):
            if entry.kind == ALIAS:
                leaf = leaves[entry.target][1]
            elif entry.kind == TENSOR:
                leaf = self.tensor(number, rank)
            elif entry.kind == VALUE:
                ((owner, _),) = self.pieces(number, rank)
                leaf = plain_value(self.record(owner, number))
            else:
                copies = self.copies[entry.copies]
                owners = zip(copies.numbers(1), copies.numbers(3), strict=True)
                leaf = [(zigzag(key), self.subtree(number, owner)) for owner, key in owners]
            leaves.append((entry.path, leaf))
        return tree(leaves) if leaves else {}


def read(folder):
    return Checkpoint(folder).state()

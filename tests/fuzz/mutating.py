"""Small random changes to bytes, JSON, pickles and zip files, mostly keeping them well formed."""

import copy
import io
import json
import math
import pickle
import pickletools
import struct
import zipfile

NUMBERS = [-1, 0, 1, 2, 3, 7, 64, 129, 255, 2**16, 2**24, 2**26, 2**28, 2**31 - 1, 2**31, 2**32 - 1]
NUMBERS += [2**63, -(2**63), 10**400]
FLOATS = [0.0, -1.0, 0.5, 5e-324, 1e-40, 1e39, 1e308, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "0", "\0", "\ud800", "é", "..", "/", "(", "*", "{", "<s>", "a" * 5000]
OTHERS = [None, True, False, [], [0], [[]], [None], ["a"], [1, 2], {}, {"a": 1}, {"": {}}]
ODD = NUMBERS + FLOATS + TEXTS + OTHERS


def scrambled(content, random, within=None):
    """`within` bytes at the start, such as a header, take the change."""
    at, size = random.randrange(within or len(content) or 1), random.choice([1, 1, 2, 4, 8, 40])
    word = struct.pack("<I", random.choice(NUMBERS) % 2**32)
    source = random.randrange(len(content) or 1)
    start, new, stop = random.choice(
        [
            (at, bytes(byte ^ 1 << random.randrange(8) for byte in content[at : at + 1]), at + 1),
            (at, random.randbytes(size), at + size),
            (at, word, at + 4),
            (at // 4 * 4, word, at // 4 * 4 + 4),
            (at, content[source : source + size], at + size),
            (at, content[source : source + size], at),
            (at, b"", random.choice([at + size, len(content)])),
        ]
    )
    return content[:start] + new + content[stop:]


def like(old, random):
    """Mostly of the same type, which gets further than anything else does."""
    if random.random() < 0.3:
        return copy.deepcopy(random.choice(ODD))
    match old:
        case bool():
            return not old
        case int():
            near = [old - 1, old + 1, old * 2, old // 2, -old, random.randrange(40)]
            return random.choice(random.choice([near, NUMBERS]))
        case float():
            return random.choice(FLOATS)
        case str():
            text, at = random.choice(TEXTS), random.randrange(len(old) + 1)
            digit = str(random.choice(NUMBERS))
            return random.choice([text, old[:at], old[:at] + text + old[at:], old[:at] + digit])
        case list():
            return random.choice([old[1:], old[::-1], old * 2, old[:1] * 200, [old]])
    return copy.deepcopy(random.choice(ODD))


def _places(tree, weight=1.0):
    """Each holder and key, with a weight. A long table is no likelier than a short one."""
    if isinstance(tree, dict | list) and tree:
        share = weight * min(1, 24 / len(tree))
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield (tree, key), share
            yield from _places(tree[key], share)


def change(tree, random):
    """One entry of plain data, in place."""
    if not (found := list(_places(tree))):
        return
    places, weights = zip(*found, strict=True)
    ((holder, key),) = random.choices(places, weights)
    old, roll = holder[key], random.random()
    if roll < 0.07:
        del holder[key]
    elif roll < 0.12 and isinstance(holder, dict):
        holder[str(like(key, random))] = holder.pop(key)
    elif roll < 0.35:
        peers = [each[k] for each, k in places if type(each[k]) is type(old)]
        holder[key] = copy.deepcopy(random.choice(peers))
    else:
        holder[key] = like(old, random)


def changed_json(content, random):
    tree = json.loads(content)
    for _ in range(random.choice([1, 1, 2, 3])):
        change(tree, random)
    return json.dumps(tree).encode()


def _pushing(value):
    """Opcodes that leave the value on the stack, and the memo alone."""
    pickler = pickle.Pickler(stream := io.BytesIO(), 3)
    pickler.fast = True
    pickler.dump(value)
    return stream.getvalue()[2:-1]


_DOUBLING = pickle.DUP + pickle.TUPLE2
_WRAPPINGS = [pickle.TUPLE1, pickle.TUPLE1 * 900, _DOUBLING, _DOUBLING * 60]
_VALUE_MAKERS = ("TUPLE", "REDUCE", "BINPERSID", "SETITEM", "APPEND", "BUILD", "BINGET", "BININT")


def changed_pickles(content, random):
    """One opcode of the pickles at the start. What follows them, such as tensors, stays."""
    stream, ops = io.BytesIO(content), []
    for _ in range(5):  # as in PyTorch's old format, where the tensors may begin as a pickle does
        if content.startswith(pickle.PROTO, stream.tell()):
            ops += pickletools.genops(stream)
    ends = [start for _, _, start in ops[1:]] + [stream.tell()]
    codes = [
        content[start:end] * (op.name != "FRAME")
        for (op, _, start), end in zip(ops, ends, strict=True)
    ]
    roll = random.random()
    if roll < 0.4:
        at = random.choice([n for n, (op, *_) in enumerate(ops) if _is_literal(op)])
        codes[at] = _pushing(like(ops[at][1], random))
    elif roll < 0.8:  # whatever is on top of the stack gives way to something else
        at = random.choice(
            [n for n, (op, *_) in enumerate(ops) if op.name.startswith(_VALUE_MAKERS)]
        )
        earlier = pickle.BINGET + bytes([random.randrange(min(256, at // 4 + 1))])
        odd = _pushing(random.choice([*ODD, b"", b"a", (), (1, 2), 10**5000]))
        codes[at] += random.choice(
            [pickle.POP + odd, pickle.POP + odd, pickle.POP + earlier, random.choice(_WRAPPINGS)]
        )
    else:
        at = random.randrange(len(codes))
        codes[at] = random.choice([b"", random.choice(codes), scrambled(codes[at], random)])
    return b"".join(codes) + stream.read()


def _is_literal(op):
    return op.name.startswith(("BININT", "BINFLOAT", "BINUNI", "SHORT_", "NEWT", "NEWF", "NONE"))


def changed_zip(content, random):
    """Of PyTorch's. Each member gets its right CRC again."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    if random.random() < 0.9:
        name = next(name for name in members if name.endswith("/data.pkl"))
        members[name] = changed_pickles(members[name], random)
    else:
        name = random.choice(list(members))
        members[name] = scrambled(members[name], random)
    method = random.choices([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED], [9, 1])[0]
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member, method)
    return stream.getvalue()


def changed_safetensors(content, random):
    """Names, shapes and types change with the sizes kept true, or else anything in the header."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    name = random.choice([name for name in header if name != "__metadata__"])
    entry, roll = header[name], random.random()
    shape, size = entry["shape"], math.prod(entry["shape"])
    if roll < 0.3:
        entry["shape"] = random.choice([shape[::-1], [size], [1, size], [*shape, *[1] * 70]])
    elif roll < 0.45:
        entry["dtype"], factor = random.choice([("I32", 1), ("F16", 2), ("BF16", 2), ("BOOL", 4)])
        shape[-1] *= factor
    elif roll < 0.6:
        header[str(like(name, random))] = header.pop(name)
    elif roll < 0.75:  # an empty tensor may claim any other length
        empty = {"shape": random.sample([0, random.choice(NUMBERS)], 2), "data_offsets": [0, 0]}
        header[name], header["spare.rotary_emb.inv_freq"] = entry | empty, entry
    else:
        change(header, random)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]


def changed_lines(content, random):
    lines = [line.split(" ") for line in content.decode().split("\n")]
    words = random.choice(lines[: random.choice([4, None])])
    at = random.randrange(len(words))
    words[at] = str(like(int(words[at]) if words[at].isdigit() else words[at], random))
    return "\n".join(map(" ".join, lines)).encode(errors="surrogatepass")


def changed_file(path, random):
    """The new content, by the kind that the old is of."""
    content = path.read_bytes()
    if random.random() < 0.15:
        return scrambled(content, random)
    if content.startswith(b"PK\3\4"):
        return changed_zip(content, random)
    if path.suffix in (".pt", ".pkl"):
        return changed_pickles(content, random)
    if path.suffix == ".json":
        return changed_json(content, random)
    if path.suffix == ".safetensors":
        return changed_safetensors(content, random)
    if path.suffix in (".txt", ".py") or content.startswith(b"minbpe"):
        return changed_lines(content, random)
    return scrambled(content, random, random.choice([min(44, len(content)), None]))

"""llguidance follows references by recursion, and a long chain of them would crash the process."""

from collections.abc import Iterable, Mapping


def search_depth(links: Mapping[str, Iterable[str]], start: str) -> int:
    """How deep a search goes that takes each name's links in order, and no name twice."""
    path, seen, deepest = [iter([start])], set(), 0
    while path:
        if (name := next(path[-1], None)) is None:
            path.pop()
        elif name not in seen:
            seen.add(name)
            deepest = max(deepest, len(path))
            path.append(iter(links.get(name, ())))
    return deepest

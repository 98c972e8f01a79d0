"""Connected components of samples that share source images."""

from collections import defaultdict
from collections.abc import Iterable, Mapping


def find_connected_groups(sources: Mapping[str, Iterable[str]]) -> list[list[str]]:
    """Return the sorted groups of names that are linked, directly or not, by one of their `sources`."""
    users = defaultdict(list)
    for name, photos in sources.items():
        for photo in photos:
            users[photo].append(name)
    groups, seen = [], set()
    for first in sorted(sources):
        if first in seen:
            continue
        group = [first]
        seen.add(first)
        for name in group:
            for photo in sources[name]:
                linked = [other for other in dict.fromkeys(users.pop(photo, ())) if other not in seen]
                seen.update(linked)
                group += linked
        groups.append(sorted(group))
    return groups

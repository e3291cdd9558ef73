"""Functions of a little over 150 tokens, and a small change to ask for."""

from __future__ import annotations

from random import Random

_FUNCTIONS = (
    """\
def summarize_sales(path, minimum=0):
    totals = {}
    with open(path, newline="") as handle:
        for row in csv.DictReader(handle):
            region = row["region"].strip().title()
            amount = float(row["price"]) * int(row["units"])
            if amount < minimum:
                continue
            totals[region] = totals.get(region, 0.0) + amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for position, (region, amount) in enumerate(ranked, start=1):
        print(f"{position:>2}. {region:<20} {amount:10.2f}")
    return ranked
""",
    """\
def shortest_path(graph, start, goal):
    queue = [(0, start, [start])]
    visited = set()
    while queue:
        cost, node, route = heapq.heappop(queue)
        if node == goal:
            return cost, route
        if node in visited:
            continue
        visited.add(node)
        for neighbour, weight in graph.get(node, {}).items():
            if weight < 0:
                raise ValueError(f"negative edge from {node} to {neighbour}")
            if neighbour not in visited:
                heapq.heappush(queue, (cost + weight, neighbour, route + [neighbour]))
    raise LookupError(f"no route from {start} to {goal}")
""",
    """\
def fetch_with_retry(session, url, attempts=5):
    delay = 0.5
    for attempt in range(1, attempts + 1):
        try:
            response = session.get(url, timeout=10)
        except ConnectionError as error:
            logger.warning("attempt %d failed: %s", attempt, error)
        else:
            if response.status_code < 500:
                response.raise_for_status()
                return response.json()
            logger.warning("server answered %d", response.status_code)
        time.sleep(delay + random.uniform(0, 0.1))
        delay = min(delay * 2, 30)
    raise TimeoutError(f"gave up on {url} after {attempts} attempts")
""",
    """\
def parse_settings(text):
    settings = {"default": {}}
    section = "default"
    for number, raw in enumerate(text.splitlines(), start=1):
        line = raw.split("#", 1)[0].strip()
        if not line:
            continue
        if line.startswith("[") and line.endswith("]"):
            section = line[1:-1].lower()
            settings.setdefault(section, {})
        elif "=" in line:
            key, value = line.split("=", 1)
            settings[section][key.strip()] = value.strip()
        else:
            raise SyntaxError(f"line {number} is not understood: {raw!r}")
    return settings
""",
    """\
def free_slots(meetings, day_start=9 * 60, day_end=17 * 60):
    merged = []
    for begin, end in sorted(meetings):
        if merged and begin <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([begin, end])
    gaps = []
    cursor = day_start
    for begin, end in merged:
        if begin - cursor >= 15:
            gaps.append((cursor, begin))
        cursor = max(cursor, end)
    if cursor < day_end:
        gaps.append((cursor, day_end))
    return gaps
""",
    """\
def prune_backups(folder, keep_days=30, dry_run=False):
    cutoff = datetime.now() - timedelta(days=keep_days)
    removed = []
    for entry in sorted(Path(folder).glob("*.tar.gz")):
        modified = datetime.fromtimestamp(entry.stat().st_mtime)
        if modified >= cutoff or entry.name.startswith("monthly"):
            continue
        if not dry_run:
            entry.unlink()
            entry.with_suffix(".sha256").unlink(missing_ok=True)
        removed.append(entry.name)
    print(f"{len(removed)} old archives found in {folder}")
    return removed
""",
)


def edits(random: Random, count: int) -> list[str]:
    """Prompts that ask for a function again under a new name.

    Asked to rename a variable, the benchmark's model copies the code unchanged.
    """
    prompts = []
    for code in random.sample(_FUNCTIONS, count):
        name = code.removeprefix("def ").partition("(")[0]
        prompts.append(
            f"```python\n{code}```\n\nRename this function from `{name}` to `{name}_v2`. "
            "Reply with the complete code only."
        )
    return prompts

"""A synthetic dataset with a certification mask. The same sizes always give the same bytes."""

import itertools
import json
import random
import uuid
from pathlib import Path

DATASET = "/Synthetic/Run2024A-v1/MINIAOD"
SITES = [f"T2_XX_Site{number:02}" for number in range(30)]
LUMIS_PER_FILE = 100
FILES_PER_BLOCK = 50
SEED = 1


def write_dataset(folder: Path, files: int) -> None:
    """Write catalog.json and mask.json."""
    folder.mkdir()
    last_lumi = {}
    with (folder / "catalog.json").open("w") as catalog:
        for number, file in enumerate(_files(files)):
            catalog.write(("," if number else "[") + json.dumps(file, separators=(",", ":")))
            for run, lumis in file["lumis"].items():
                last_lumi[run] = max(last_lumi.get(run, 0), lumis[-1])
        catalog.write("]")
    (folder / "mask.json").write_text(json.dumps(_mask(last_lumi)))


def _files(count):
    rng = random.Random(SEED)
    stream = _recorded_lumis(rng)
    for index in range(count // FILES_PER_BLOCK):
        block = f"{DATASET}#{_random_id(rng)}"
        sites = sorted(rng.sample(SITES, rng.randint(1, 3)))
        pool = _interleaved(rng, list(itertools.islice(stream, FILES_PER_BLOCK * LUMIS_PER_FILE)))
        for start in range(0, len(pool), LUMIS_PER_FILE):
            lumis = {}
            for run, lumi in sorted(pool[start : start + LUMIS_PER_FILE]):
                lumis.setdefault(str(run), []).append(lumi)
            events = rng.randint(500 * LUMIS_PER_FILE, 1500 * LUMIS_PER_FILE)
            lfn = f"/store/data/Run2024A/Synthetic/MINIAOD/v1/{index:05}/{_random_id(rng)}.root"
            yield {"lfn": lfn, "block": block, "events": events, "size": events * 40_000} | {
                "sites": sites,
                "lumis": lumis,
            }


def _recorded_lumis(rng):
    """Yield (run, lumi) in order for ever, with an occasional lumi missing."""
    run = 380_000
    while True:
        run += rng.randint(1, 20)
        for lumi in range(1, rng.randint(200, 2500)):
            if rng.random() > 0.002:
                yield run, lumi


def _interleaved(rng, lumis):
    """Shuffle short stretches, so that a file holds several separate ranges."""
    stretches, start = [], 0
    while start < len(lumis):
        stretches.append(lumis[start : start + rng.randint(5, 40)])
        start += len(stretches[-1])
    rng.shuffle(stretches)
    return list(itertools.chain.from_iterable(stretches))


def _random_id(rng):
    return uuid.UUID(int=rng.getrandbits(128), version=4)


def _mask(last_lumi):
    """Keep about 90% of the lumis."""
    rng = random.Random(SEED)
    mask = {}
    for run in sorted(last_lumi, key=int):
        if mask and rng.random() < 0.05:
            continue
        first = min(rng.randint(1, 50), last_lumi[run])
        while first <= last_lumi[run]:
            last = min(first + rng.randint(20, 600), last_lumi[run])
            mask.setdefault(run, []).append([first, last])
            first = last + rng.randint(2, 20)
    return mask

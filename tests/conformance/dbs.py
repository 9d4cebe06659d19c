"""As much of DBS as the Publisher calls. It keeps blocks for the checks, and judges none."""

import gzip
import json
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

BLOCKS = Path("blocks.jsonl").absolute()


def blocks(dataset: str | None = None) -> list[dict]:
    lines = BLOCKS.read_text().splitlines() if BLOCKS.exists() else []
    return [block for block in map(json.loads, lines) if dataset in (None, block["dataset"]["dataset"])]


def answer(target: str, body: bytes) -> list:
    url = urlsplit(target)
    dataset = dict(parse_qsl(url.query)).get("dataset")
    match url.path.rpartition("/")[2]:
        case "bulkblocks":
            with BLOCKS.open("a") as file:
                print(json.dumps(json.loads(gzip.decompress(body))), file=file)
        case "files":
            return [file | {"is_file_valid": 1} for block in blocks(dataset) for file in block["files"]]
        case "datasets":
            return [{"dataset": dataset, "primary_ds_type": "data", "acquisition_era_name": "Run2024A"}]
        case "outputconfigs":
            return [{"global_tag": "toy"}]
        case "serverinfo":
            return [{"dbs_version": "stand-in"}]
    return []

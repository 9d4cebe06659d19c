"""Stand-ins for DBS, CRIC and the global blacklist, on one loopback HTTPS server.

Paths, parameters, rows and errors follow dbs2go (commit 8a527fc) and, for CRIC, whose source is not public,
its client in WMCore 2.4.5.2. There is also just enough of Rucio for the faults that a real one does not show
on demand: its login, and where a block is.
"""

import gzip
import json
import re
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

TOKEN = "crab_server-stand-in-token"
_DBS_NAME = re.compile(r"/[\w.-]+/(\*|[A-Za-z][\w.-]*)/[A-Z_.-]+")
_DBS_PARAMETERS = {
    "datasets": {"dataset", "detail", "dataset_access_type"},
    "blocks": {"dataset", "detail"},
    "files": {"block_name", "detail", "validFileOnly"},
    "filesummaries": {"block_name", "validFileOnly"},
    "filelumis": {"block_name", "validFileOnly"},
    "fileparents": {"block_name"},
    "blockorigin": {"block_name"},
}


@dataclass
class File:
    lfn: str
    lumis: dict[int, list[int]]
    events: int = 100
    valid: bool = True
    parents: tuple[str, ...] = ()


@dataclass
class Block:
    name: str
    files: list[File]
    replicas: dict[str, str] = field(default_factory=dict)
    """Storage node to AVAILABLE or UNAVAILABLE."""
    origin: str | None = "UNKNOWN"
    instance: str = "global"
    access: str = "VALID"

    @property
    def dataset(self):
        return self.name.partition("#")[0]


@dataclass
class Reply:
    body: bytes = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    pause_s: float = 0
    """Before each piece of the body."""
    broken: bool = False
    """The connection closes before the body has ended."""


def register(blocks, rucio, size=1000):
    """Give a Tenant of the real Rucio the blocks that have replicas. An incomplete one has the first file."""
    for block in blocks:
        lfns = [file.lfn for file in block.files]
        if len(lfns) == 1 and "UNAVAILABLE" in block.replicas.values():
            lfns.append(f"{lfns[0]}.rest")
        copies = {node: lfns if state == "AVAILABLE" else lfns[:1] for node, state in block.replicas.items()}
        if copies and lfns not in copies.values():  # Rucio learns of a file only through a copy.
            copies["T3_XX_Origin_Temp"] = lfns[1:]
        if copies:
            rucio.add_block(block.name, copies, size)


def dbs_list(rows) -> bytes:
    return ("[\n" + ",".join(json.dumps(row) + "\n" for row in rows) + "]\n" if rows else "[]").encode()


def dbs_error(message, code=103, reason="nil") -> bytes:
    error = {"reason": reason, "message": message, "function": "dbs.executeAll", "code": code}
    record = {"error": error, "http": {"method": "GET", "code": 400}, "exception": 400, "type": "HTTPError"}
    return json.dumps([{**record, "message": message}]).encode()


def rucio_error(status, kind, message=None):
    problem = {"ExceptionClass": kind, "ExceptionMessage": message or kind}
    return Reply(json.dumps(problem).encode(), status, problem)


class CmsServices(ThreadingHTTPServer):
    def __init__(self, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"https://127.0.0.1:{self.server_port}"
        self.blocks: list[Block] = []
        self.readers = [
            ("T1_XX_One_Disk", "T1_XX_One"),
            ("T2_XX_Two", "T2_XX_Two"),
            ("T2_XX_Two", "T3_XX_Near"),
        ]
        self.banned: list[str] = []
        self.faults: dict[str, list[Reply]] = {}
        """Replies to give first, by the last part of the path."""
        self.calls_per_token = sys.maxsize
        """Rucio's tokens run out after this many calls."""
        self.tokens: dict[str, int] = {}
        self.pause_s = 0
        self.calls: list[str] = []
        self.hosts: set[str] = set()
        self.most_at_once = 0
        self.stopping = threading.Event()
        self._at_once = 0
        self._lock = threading.Lock()

    def settings(self, rucio=None):
        """With a Tenant of the real Rucio, that is used."""
        instances = {name: f"{self.url}/dbs/prod/{name}/DBSReader" for name in ("global", "phys03")}
        real = rucio.settings() if rucio else {"data": {"rucio_url": self.url, "pin": {"enabled": False}}}
        return {
            **real,
            "data": {"dbs_instances": instances, **real["data"]},
            "cric": {"url": self.url, "blacklist_url": f"{self.url}/usableSites.json"},
            "sites": {"catalog": "cric"},
        }

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def answer(self, target, headers):
        url = urlsplit(target)
        path = [unquote(part) for part in url.path.strip("/").split("/")]
        with self._lock:
            self.calls.append(unquote(target))
            self.hosts.add(headers["Host"])
            if self.faults.get(path[-1]):
                return self.faults[path[-1]].pop(0)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        self.stopping.wait(self.pause_s)
        with self._lock:
            self._at_once -= 1
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        match path:
            case ["dbs", "prod", _, "DBSReader", "serverinfo"] | ["ping"]:
                return Reply(b"{}")
            case ["dbs", "prod", instance, "DBSReader", call]:
                return self._dbs(instance, call, query)
            case ["auth", "x509"] if headers["X-Rucio-Account"] == "crab_server":
                return Reply(headers={"X-Rucio-Auth-Token": self._new_token()})
            case ["replicas", _, name, "datasets"] if self._spend(headers["X-Rucio-Auth-Token"]):
                if headers["Accept"] != "application/x-json-stream":
                    return rucio_error(406, "UnsupportedRequestedContentType")
                return self._replicas(name)
            case ["auth" | "replicas", *_]:
                return rucio_error(401, "CannotAuthenticate")
            case ["api", "cms", "site", "query"] if "json" in query:
                return Reply(json.dumps(self._cric(query["preset"])).encode())
            case ["usableSites.json"]:
                sites = sorted({site for _, site in self.readers})
                rows = [{"name": s, "value": "not_usable" if s in self.banned else "usable"} for s in sites]
                return Reply(json.dumps(rows).encode())
        return Reply(b"404 page not found", 404)

    def _new_token(self):
        with self._lock:
            token = f"{TOKEN}-{len(self.tokens)}"
            self.tokens[token] = self.calls_per_token
        return token

    def _spend(self, token):
        with self._lock:
            if self.tokens.get(token):
                self.tokens[token] -= 1
                return True

    def _dbs(self, instance, call, query):
        if query.keys() - _DBS_PARAMETERS[call]:
            return Reply(dbs_error("invalid parameter(s)", 118), 400)
        wanted = query.get("dataset", "")
        if wanted and not _DBS_NAME.fullmatch(wanted):
            inner = f"\nDBSError\n   Code: 118\n   Message: unable to match 'dataset' value '{wanted}'\n"
            return Reply(dbs_error("not str type", 113, inner), 400)
        blocks = [
            b for b in self.blocks if fnmatchcase(b.dataset, wanted) or b.name == query.get("block_name")
        ]
        blocks = [b for b in blocks if b.instance == instance]
        files = [(block, file) for block in blocks for file in block.files]
        if query.get("validFileOnly") == "1":
            files = [(b, f) for b, f in files if f.valid and b.access in ("VALID", "PRODUCTION")]
        lumis = [(f.lfn, run, lumi) for _, f in files for run in f.lumis for lumi in f.lumis[run]]
        rows = {
            "datasets": [
                {"dataset": block.dataset, "dataset_id": 1, "dataset_access_type": block.access}
                for block in {b.dataset: b for b in blocks}.values()
                if query.get("dataset_access_type", "VALID") in ("*", block.access)
            ],
            "blocks": [{"block_name": block.name} for block in blocks],
            "blockorigin": [{"block_name": b.name, "origin_site_name": b.origin} for b in blocks],
            "files": [
                {"logical_file_name": f.lfn, "block_name": b.name, "is_file_valid": int(f.valid), "md5": None}
                | {"event_count": f.events, "file_size": 1000 * f.events, "auto_cross_section": 0.0}
                for b, f in files
            ],
            "filesummaries": [{"num_file": len(files), "num_lumi": len({lumi[1:] for lumi in lumis})}],
            # DBS sorts nothing.
            "filelumis": [
                {"event_count": None, "logical_file_name": lfn, "lumi_section_num": lumi, "run_num": run}
                for lfn, run, lumi in sorted(lumis, key=lambda row: -row[2])
            ],
            "fileparents": [
                {"logical_file_name": f.lfn, "parent_file_id": 1, "parent_logical_file_name": parent}
                for _, f in files
                for parent in f.parents
            ],
        }[call]
        if call in ("datasets", "files") and query.get("detail", "").lower() not in ("1", "true"):
            rows = [dict([next(iter(row.items()))]) for row in rows]
        return Reply(gzip.compress(dbs_list(rows)), headers={"Content-Encoding": "gzip"})

    def _replicas(self, name):
        replicas = next((block.replicas for block in self.blocks if block.name == name), {})
        rows = [{"name": name, "rse": rse, "state": state, "bytes": 1} for rse, state in replicas.items()]
        return Reply("".join(json.dumps(row) + "\n" for row in rows).encode())

    def _cric(self, preset):
        if preset == "data-processing":
            columns, rows = ["phedex_name", "psn_name", "site_name"], [[*pair, "x"] for pair in self.readers]
        else:
            columns = ["type", "site_name", "alias"]
            rows = [row for node, site in self.readers for row in (["phedex", "x", node], ["psn", "x", site])]
        return {"desc": {"columns": columns}, "result": rows}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        reply = self.server.answer(self.path, self.headers)
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Transfer-Encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()
        for start in range(0, len(reply.body), 61):
            self.server.stopping.wait(reply.pause_s)
            piece = reply.body[start : start + 61]
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        if reply.broken:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


@contextmanager
def cms_services(tls):
    """`tls` is the server's SSL context."""
    with CmsServices(tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()

"""One test's part of the shared Rucio, and root's ways to fill it and look at it."""

import json
import secrets
from functools import cached_property
from urllib.parse import quote

import httpx

from worker.settings.core import CertificateSettings
from worker.settings.https import https_client

ONE, TWO, TAPE = "T1_XX_One_Disk", "T2_XX_Two", "T1_XX_One_Tape"
JUDGES = ("cleaner", "injector", "evaluator", "repairer")
_USES = dict.fromkeys(("read", "write", "delete"), 1)
_MOCK_PROTOCOL = {
    "hostname": "localhost",
    "port": 1,
    "impl": "rucio.rse.protocols.mock.Default",
    "domains": {"lan": _USES, "wan": {**_USES, "third_party_copy_read": 1, "third_party_copy_write": 1}},
}


class Root:
    """Calls as root. It shares no code with the product's client, of which it is the judge."""

    def __init__(self, server):
        self.server = server
        self.tls = {**server.authority.tls_settings(server.service), "ca": str(server.trusted)}
        """The [tls] settings of a TaskWorker. They also trust whatever `server.authority` signs."""
        self._http = https_client(CertificateSettings(**self.tls), 200)
        self._nodes = set()
        try:
            login = self._http.get(f"{server.url}/auth/x509", headers={"X-Rucio-Account": "root"})
        except httpx.RequestError as error:
            raise AssertionError(f"Rucio did not start:\n{server.log.read_text()}") from error
        self._http.headers["X-Rucio-Auth-Token"] = login.headers["X-Rucio-Auth-Token"]
        self.add_account("crab_server")
        for account in ("crab_tape_recall", "crab_input"):
            self.add_account(account, admin="true")

    def call(self, method, path, body=None, *, may_exist=False, **query):
        """Return the JSON values of the reply, as a list."""
        reply = self._http.request(method, f"{self.server.url}/{path}", json=body, params=query)
        assert reply.is_success or (may_exist and reply.status_code == 409), (path, reply.text)
        return [json.loads(line) for line in reply.text.splitlines() if line[:1] in ("{", "[")]

    def add_account(self, name, common_name="service", **attributes):
        """With the scope user.NAME. A certificate for `common_name`, or a proxy of it, logs in."""
        mail = {"email": "nobody@example.org"}
        kind = "GROUP" if name.endswith("_group") else "USER"
        self.call("POST", f"accounts/{name}", {"type": kind, **mail}, may_exist=True)
        identity = {"identity": f"CN={common_name},DC=test", "authtype": "X509", **mail}
        self.call("POST", f"accounts/{name}/identities", identity, may_exist=True)
        self.call("POST", f"accounts/{name}/scopes/user.{name}", may_exist=True)
        for key, value in attributes.items():
            self.call("POST", f"accounts/{name}/attr/{key}", {"key": key, "value": value}, may_exist=True)

    def add_node(self, name, **attributes):
        """Add a storage node, unless it is there. Its name says whether it is tape, or temporary."""
        if name in self._nodes:
            return name
        kind = {"rse_type": "TAPE" if "Tape" in name else "DISK", "deterministic": "_Temp" not in name}
        self.call("POST", f"rses/{name}", kind, may_exist=True)
        protocol = {**_MOCK_PROTOCOL, "prefix": f"/{name}"}
        self.call("POST", f"rses/{name}/protocols/mock", protocol, may_exist=True)
        for key, value in attributes.items():
            self.call("POST", f"rses/{name}/attr/{key}", {"value": value}, may_exist=True)
        self._nodes.add(name)
        return name

    def connect(self, source, destination):
        """Without this, Rucio finds no source for a transfer."""
        self.call("POST", f"rses/{source}/distances/{destination}", {"distance": 1}, may_exist=True)

    def set_quota(self, account, node, size):
        self.call("POST", f"accounts/{account}/limits/local/{node}", {"bytes": size})


class Tenant:
    """`tag` is this test's alone. A name that has it in it cannot meet another test's."""

    def __init__(self, root):
        self.root = root
        self.call = root.call
        self.url = root.server.url
        self.authority = root.server.authority
        self.tag = "t" + secrets.token_hex(3)

    @cached_property
    def scope(self):
        """Stands for the scope `cms`, so datasets and files need no tag."""
        self.call("POST", f"accounts/root/scopes/cms{self.tag}")
        return f"cms{self.tag}"

    @cached_property
    def user(self):
        """An account with no quota. `authority.client(user)` logs in to it."""
        self.root.add_account(f"alice{self.tag}", f"alice{self.tag}")
        return f"alice{self.tag}"

    def settings(self):
        return {"tls": self.root.tls, "data": {"rucio_url": self.url, "rucio_scope": self.scope}}

    def turn(self, daemons=(*JUDGES, "conveyor"), files=None):
        """Run daemons once, for the rules that have the tag in their scope, name, account or expression.

        With `files`, only those are transferred. The evaluator needs the tag in the scope or name.
        """
        self.call("POST", "turn", {"tag": self.tag, "daemons": daemons, "files": files})

    def add_container(self, name, children=(), scope=None):
        scope = scope or self.scope
        self.call("POST", f"dids/{scope}/{quote(name, safe='')}", {"type": "CONTAINER"}, may_exist=True)
        if children:
            dids = [{"scope": self.scope, "name": child} for child in children]
            self.call("POST", f"dids/{scope}/{quote(name, safe='')}/dids", {"dids": dids})

    def add_block(self, name, copies, size=1000):
        """Add a block to its dataset. `copies` gives the names of the files at each storage node."""
        self.call("POST", f"dids/{self.scope}/{quote(name, safe='')}", {"type": "DATASET"})
        for node, lfns in copies.items():
            self.add_copies(node, lfns, size)
        dids = [{"scope": self.scope, "name": lfn} for lfn in sorted(set().union(*copies.values()))]
        if dids:
            self.call("POST", f"dids/{self.scope}/{quote(name, safe='')}/dids", {"dids": dids})
        self.add_container(name.partition("#")[0], [name])

    def add_copies(self, node, lfns, size=1000):
        self.root.add_node(node)
        files = [{"scope": self.scope, "name": lfn, "bytes": size, "adler32": "0a0b0c0d"} for lfn in lfns]
        if "_Temp" in node:
            files = [{**file, "pfn": f"mock://localhost:1/{node}/{self.tag}{file['name']}"} for file in files]
        self.call("POST", "replicas/", {"rse": node, "files": files})

    def rules(self, **filters):
        """Return this test's rules, as Rucio lists them."""
        named = ("scope", "name", "account", "rse_expression")
        rules = self.call("GET", "rules/", **filters)
        return [rule for rule in rules if any(self.tag in rule[key] for key in named)]

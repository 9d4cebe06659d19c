"""Two sites in the real Rucio: `near`, with temporary storage at a given URL, and the destination `far`."""

from urllib.parse import quote, urlsplit

from worker.api import Submitter

GIB = 2**30


class Grid:
    def __init__(self, rucio, url):
        self.rucio, self.url, root = rucio, url, rucio.root
        self.user = Submitter(name=rucio.user, dn=f"/DC=test/CN={rucio.user}")
        self.scope = f"user.{rucio.user}"
        self.near = root.add_node(f"T2_XX_Near{rucio.tag}", lfn2pfn_algorithm="cmstfc")
        self.temporary = root.add_node(f"{self.near}_Temp")
        self.far = root.add_node(f"T2_XX_Far{rucio.tag}")
        self.proxy = rucio.authority.proxy(rucio.authority.client(rucio.user))
        address, uses = urlsplit(url), dict.fromkeys(("read", "write", "third_party_copy_read"), 1)
        webdav = {"hostname": address.hostname, "port": address.port, "prefix": "/"}
        webdav |= {"impl": "rucio.rse.protocols.webdav.Default", "domains": {"wan": uses}}
        rucio.call("DELETE", f"rses/{self.near}/protocols/mock")
        for node in (self.near, self.temporary):
            rucio.call("POST", f"rses/{node}/protocols/davs", webdav)
        root.connect(self.temporary, self.far)
        root.set_quota(rucio.user, self.far, 100 * GIB)

    def settings(self, **stageout):
        return {
            **self.rucio.settings(),
            "credentials": {"plugin": "file", "proxy_file": str(self.proxy)},
            "access": {"groups": {self.user.name: ["/cms"]}},
            "stageout": {"endpoints": {self.near: self.url}, "temporary_sites": {"*": self.near}, **stageout},
        }

    def add_group(self, member):
        """Return the name of a group whose account `member` may use."""
        group = f"top{self.rucio.tag}"
        self.rucio.root.add_account(f"{group}_group", member)
        self.rucio.call("POST", f"accounts/{group}_group/scopes/group.{group}")
        self.rucio.root.set_quota(f"{group}_group", self.far, 100 * GIB)
        return group

    def rules(self):
        """By container."""
        rules = self.rucio.rules()
        assert len({rule["name"] for rule in rules}) == len(rules)
        return {rule["name"]: rule for rule in rules}

    def transfer_rule(self):
        [rule] = (rule for name, rule in self.rules().items() if "_TRANSFER." in name)
        return rule

    def locks(self, rule):
        return sorted(
            (lock["name"], lock["state"]) for lock in self.rucio.call("GET", f"rules/{rule['id']}/locks")
        )

    def did(self, name, call="dids"):
        return self.rucio.call("GET", f"dids/{self.scope}/{quote(name, safe='')}/{call}")

    def blocks(self, container):
        """The files of each."""
        names = (block["name"] for block in self.did(container))
        return {name: sorted(file["name"] for file in self.did(name)) for name in names}

    def waiting(self):
        """The files that Rucio knows in temporary storage, by LFN, each with its `url` there."""
        dids = [{"scope": self.scope, "name": rule["name"]} for rule in self.rucio.rules()]
        body = {"dids": dids, "rse_expression": self.temporary, "schemes": ["davs"]}
        files = self.rucio.call("POST", "replicas/list", body) if dids else []
        return {file["name"]: {**file, "url": url} for file in files for url in file["pfns"]}

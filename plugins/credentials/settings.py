"""Users' credentials."""

import glob
import os
from collections.abc import Iterable

from worker.api import CredentialChoice, NonNegative, PluginSettings, Positive, Seconds


class CredentialSettings(CredentialChoice, PluginSettings, frozen=True):
    """Users' credentials."""

    table = "credentials"

    proxy_file: str | None = None
    """For `file`: the proxy, with {user} for the login. Without {user}, all users' jobs get the same one."""
    myproxy_server: str | None = None
    """For `myproxy`: the server, as host[:port]. The worker shows it the certificate in [tls]."""
    hours: Positive = 168
    """The lifetime to ask MyProxy for."""
    subjects: dict[str, str] = {}
    """The DN of each login. It is needed for tasks that come from a file, since those carry no DN."""
    vo: str = "cms"
    """The VO of a task that names none. With "", such a task's proxy gets no VOMS attributes."""
    vomses: str | None = None
    """The file or folder that lists the VOMS servers. By default /etc/vomses."""
    voms_folder: str | None = None
    """The folder of files that identify the VOMS servers. By default /etc/grid-security/vomsdir."""
    folder: str | None = None
    """Where each worker keeps the proxies that it has fetched. By default `proxies` in `home`."""
    cache_s: NonNegative = 600
    """How long a fetched proxy is used before MyProxy is asked again."""
    timeout_s: Seconds = 60
    """The time limit for one call to MyProxy or VOMS."""

    def __post_init__(self) -> None:
        if self.plugin == "file" and not self.proxy_file:
            raise ValueError("the plugin file needs proxy_file")
        if self.plugin == "myproxy" and not self.myproxy_server:
            raise ValueError("the plugin myproxy needs myproxy_server")
        if self.plugin == "myproxy" and self.hours <= self.min_hours:
            raise ValueError("hours must be more than min_hours")

    def private_files(self) -> Iterable[str | None]:
        pattern = glob.escape(os.path.expanduser(self.proxy_file or "")).replace("{user}", "*")
        return self.folder, self.proxy_file, *glob.glob(pattern)

"""Users' credentials."""

from worker.settings.base import NonNegative, Positive, Seconds, Section


class CredentialSettings(Section, frozen=True):
    """Users' credentials."""

    plugin: str = "none"
    """The credentials plugin: none, file or myproxy."""
    min_hours: NonNegative = 120
    """A DAG is submitted only with a proxy that lasts this long."""
    renew_below_hours: NonNegative = 48
    """A running DAG whose proxy has less left is given a new one."""
    renew_interval_s: Seconds = 3600
    """How often such DAGs are looked for."""
    siteconf: str | None = None
    """A copy of SITECONF. A site whose GlideinConfig/local-users.txt lists a user is one of their groups."""
    proxy_file: str | None = None
    """For `file`: the proxy, with {user} for the login. Without {user}, all users' jobs get the same one."""
    myproxy_server: str | None = None
    """For `myproxy`: host[:port]. It sees the certificate in [tls]."""
    hours: Positive = 168
    """The lifetime to ask MyProxy for."""
    subjects: dict[str, str] = {}
    """Login to DN, for tasks that come from a file and so carry none."""
    vo: str = "cms"
    """The VO of a task that names none. With "", such a task's proxy gets no VOMS attributes."""
    vomses: str | None = None
    """The file or folder that lists the VOMS servers. By default /etc/vomses."""
    voms_folder: str | None = None
    """What identifies the VOMS servers. By default /etc/grid-security/vomsdir."""
    folder: str | None = None
    """Where each worker keeps the proxies that it has fetched. By default `proxies` in `home`."""
    cache_s: NonNegative = 600
    """A fetched proxy is used for this long without asking again."""
    timeout_s: Seconds = 60
    """For one call to MyProxy or VOMS."""

    def __post_init__(self) -> None:
        if self.plugin == "file" and not self.proxy_file:
            raise ValueError("the plugin file needs proxy_file")
        if self.plugin == "myproxy" and not self.myproxy_server:
            raise ValueError("the plugin myproxy needs myproxy_server")
        if self.plugin == "myproxy" and self.hours <= self.min_hours:
            raise ValueError("hours must be more than min_hours")

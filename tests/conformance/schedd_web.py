"""The schedd's web server: Apache, with config/production/schedd-httpd.conf on one port of two."""

from pathlib import Path

from tests.conformance import front

_MODULES = ("mpm_event", "authz_core", "alias", "rewrite", "headers", "proxy", "proxy_http", "ssl")


def command(authority, web_folders: Path) -> list:
    host, identity = authority.client("schedd"), Path("schedd.pem").absolute()
    identity.write_text(host.certificate.read_text() + host.key.read_text())
    shipped = (Path(__file__).parents[2] / "config/production/schedd-httpd.conf").read_text()
    for example, here in {
        "192.0.2.0/24": "127.0.0.1",
        "/home/grid": web_folders,
        "crab-tw01.example.org": "tw.example.test:9443",
        "the-content-of-web_secret_file": front.KEY.decode(),
        "/etc/grid-security/certificates": authority.ca_folder,
        "/etc/httpd/host.pem": identity,
    }.items():
        assert example in shipped
        shipped = shipped.replace(example, str(here))
    lines = [
        *(f"LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so" for name in _MODULES),
        *("ServerName localhost", "PidFile httpd.pid", "ErrorLog httpd.log", f"Alias /mon {web_folders}"),
        *(f"Listen 127.0.0.1:{port}" for port in (front.SCHEDD_AND_US, front.SCHEDD_ALONE)),
        f"<VirtualHost *:{front.SCHEDD_AND_US}>\n{shipped}</VirtualHost>",
    ]
    Path("httpd.conf").write_text("\n".join([*lines, ""]))
    # Apache refuses to serve as root.
    return ["unshare", "--map-user=1000", "--map-group=1000", "apache2", "-X", "-d", ".", "-f", "httpd.conf"]

import ssl

import pytest

from tests.support.certificates import Authority
from tests.support.cms_services import Reply, cms_services
from tests.support.datasets import offline_services
from worker.contracts.registry import SITE_CATALOGS
from worker.errors import Retry, SettingsError

SITES = {"T1_XX_One", "T2_XX_Two", "T3_XX_Near"}
AT_ONCE = {"refresh_s": 1e-9, "blacklist_refresh_s": 1e-9}


@pytest.fixture
def start(tmp_path, cms_settings):
    """Each catalogue is that of a new process on the same host."""
    return lambda **cric: offline_services(tmp_path, **cms_settings(cric=cric)).plugin(SITE_CATALOGS, "cric")


def test_the_lists_are_fetched_once_and_again_when_they_are_old(start, cms):
    cms.banned = ["T2_XX_Two"]
    for catalog in (start(), start()):
        assert catalog.processing_sites() == SITES
        assert catalog.storage_map() == {
            "T1_XX_One_Disk": ["T1_XX_One"],
            "T2_XX_Two": ["T2_XX_Two", "T3_XX_Near"],
        }
        assert catalog.banned_sites() == {"T2_XX_Two"}
    assert len(cms.calls) == 3
    assert cms.calls[0] == "/api/cms/site/query/?json&preset=site-names&rcsite_state=ANY"
    cms.banned, cms.readers = [], [("T2_XX_New", "T2_XX_New")]
    catalog = start(**AT_ONCE)
    assert (catalog.processing_sites(), catalog.banned_sites()) == ({"T2_XX_New"}, set())


@pytest.mark.parametrize(
    "outage",
    [Reply(status=500), Reply(status=403), Reply(), Reply(b'{"desc": {"columns": ["alias"]}, "result": []}')],
)
def test_old_lists_outlive_an_outage_and_a_restart(start, cms, outage):
    cms.banned = ["T2_XX_Two"]
    before = start().processing_sites(), start().banned_sites()
    cms.faults = {"query": [outage] * 9, "usableSites.json": [outage] * 9}
    catalog = start(**AT_ONCE)
    for _ in range(3):
        assert (catalog.processing_sites(), catalog.banned_sites()) == before
    assert len(cms.calls) == 4, "a service that is down is left alone for a while"


def test_without_a_usable_copy_an_outage_is_retried_and_bans_nothing(start, cms, tmp_path):
    start().processing_sites()
    (copy,) = (tmp_path / "cache").iterdir()
    copy.write_text("{")
    cms.faults = {"query": [Reply(status=500)], "usableSites.json": [Reply(status=500)]}
    catalog = start(retry_s=1e-9)
    with pytest.raises(Retry, match=r"CRIC .*500"):
        catalog.processing_sites()
    assert catalog.banned_sites() == set()
    assert catalog.processing_sites() == SITES


def test_the_system_vouches_for_the_blacklist_but_not_for_cric(start, cms, tmp_path, monkeypatch):
    public = Authority(tmp_path / "public", "Public CA")
    tls = public.server_context(public.server())
    tls.verify_mode = ssl.CERT_NONE
    with cms_services(tls) as elsewhere:
        elsewhere.banned = ["T2_XX_Two"]
        urls = elsewhere.settings()["cric"]
        assert start(**urls).banned_sites() == set()
        monkeypatch.setenv("SSL_CERT_FILE", str(public.ca_file))
        assert start(**urls).banned_sites() == {"T2_XX_Two"}
        with pytest.raises(Retry, match=r"CRIC .*does not trust its certificate"):
            start(**urls).processing_sites()


def test_it_needs_a_url(start):
    with pytest.raises(SettingsError, match=r"needs cric\.url"):
        start(url=None)

"""One can list what is in Redis: each key is spelt in one place, and the manual has them all."""

import ast
import re

import pytest

from plugins.crabserver.store import Sent, Store
from tests.support.service import ROOT
from tests.support.source import modules, strings
from worker.api import Settings, SettingsError, key_prefix
from worker.services import Services

KEYS = "worker/store/keys.py"
PREFIXES = {"plugins/crabserver/store.py": "crabserver", "plugins/data/tape/claims.py": "tape_recall"}
PLUGIN_STORES = sorted(PREFIXES)
SOURCE = dict(modules())
PATTERNS = {re.sub(r"<\w+>", "{}", text) for text in strings(SOURCE[KEYS]) if re.match(r"tw:\w", text)}


def test_keys_are_spelt_in_one_module_and_a_plugins_own_in_one_of_its_own():
    assert [path for path in SOURCE if re.search(r"\btw:", (ROOT / path).read_text())] == [KEYS]
    assert [path for path in SOURCE if re.search(r"(?<!def )key_prefix\(", (ROOT / path).read_text())] == (
        PLUGIN_STORES
    )


def test_a_plugin_uses_redis_only_in_its_store():
    def uses_redis(module):
        return any(
            (isinstance(node, ast.Attribute) and node.attr == "redis")
            or (
                isinstance(node, ast.Import | ast.ImportFrom)
                and re.search(r" redis\b(?! import RedisError$)", ast.unparse(node))
            )
            for node in ast.walk(module)
        )

    assert [path for path, module in modules("plugins") if uses_redis(module)] == PLUGIN_STORES


def test_the_manual_lists_every_key_and_no_other():
    listed = re.findall(r"`(tw:[^`]*)`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
    of_plugins = {
        key_prefix(plugin) + re.sub(":$", ":{}", text.removeprefix("{}"))
        for path, plugin in PREFIXES.items()
        for text in strings(SOURCE[path])
        if text.startswith("{}")
    }
    assert {re.sub(r"<\w+>", "{}", key) for key in listed} == PATTERNS | of_plugins


def test_no_plugin_gets_a_prefix_under_which_we_keep_keys():
    ours = {pattern.split(":")[1] for pattern in PATTERNS if pattern.count(":") > 1}
    assert {"task", "timings"} < ours
    for name in (*ours, "", "task:x"):
        with pytest.raises(SettingsError, match="Choose another"):
            key_prefix(name)


def test_crabservers_store_writes_what_a_released_worker_reads(redis_url):
    services = Services(Settings(redis_url=redis_url))
    store, redis = Store(services), services.redis
    for flag in (store.recovered, store.rest_is_down, store.cache_is_down):
        assert not flag.is_set()
        flag.set()
    store.note_sent("t", Sent(failures=store.draw_ticket()))
    store.queue_log("t", 0)
    with store.row_lock("t") as renew, store.row_lock("t") as second:
        assert renew and second is None
        assert {key.decode(): redis.type(key).decode() for key in redis.scan_iter()} == {
            "tw:crabserver:recovered": "string",
            "tw:crabserver:down:rest": "string",
            "tw:crabserver:down:cache": "string",
            "tw:crabserver:ticket": "string",
            "tw:crabserver:sent:t": "string",
            "tw:crabserver:logs": "zset",
            "tw:crabserver:lock:t": "string",
        }
    assert redis.get("tw:crabserver:sent:t") == b'{"format":1,"body":{"failures":1}}'


def test_a_lock_that_has_run_out_ends_the_work_on_its_row(redis_url):
    services, done = Services(Settings(redis_url=redis_url)), []
    with Store(services).row_lock("t") as renew:
        renew()
        done.append("first")
        services.redis.set("tw:crabserver:lock:t", "another worker's")
        renew()
        done.append("second")
    assert (done, services.redis.get("tw:crabserver:lock:t")) == (["first"], b"another worker's")

"""Flower, and an operator at a browser that is 1280 px wide."""

import os
import shutil
import sys
from base64 import b64encode
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver.common.by import By

from tests.support.forks import ForkedChild
from tests.support.waiting import eventually

WIDTH = 1280
COMMAND = [sys.executable, "-m", "celery", "-A", "worker", "flower"]

_ROWS = """
const heads = [...document.querySelectorAll('.dataTables_scrollHead th')].map(th => th.dataset.column);
return [...document.querySelectorAll('#tasks-table tbody tr[id]')].map(row => (
    {...Object.fromEntries([...row.cells].map((cell, n) => [heads[n], cell.textContent])), uuid: row.id}
));
"""
_SETTLED = """
const table = $('#tasks-table').DataTable(), asked = table.ajax.params();
return asked.search.value.includes(arguments[0]) && table.ajax.json()?.draw === asked.draw;
"""
_CUT_OFF = """
const parts = document.querySelectorAll('main *:not(svg, svg *, input, .visually-hidden)');
const boxes = [document.documentElement, ...parts];
return boxes.filter(box => box.clientWidth > 0 && (
    box.scrollWidth > box.clientWidth + 2 || box.getBoundingClientRect().right > innerWidth + 1
)).map(box => box.outerHTML.slice(0, 200));
"""


def start_flower(log, environment, url, command=COMMAND):
    flower = ForkedChild("Flower", command, log, environment)

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/healthcheck", trust_env=False, timeout=60).is_success

    flower.wait_until(answers)
    return flower


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    # Chromium's own sandbox does not start under root. It sees only our pages, and resolves no name.
    for flag in (
        "headless",
        "no-sandbox",
        "disable-gpu",
        "disable-dev-shm-usage",
        f"window-size={WIDTH},1000",
    ):
        options.add_argument(f"--{flag}")
    for flag in ("disable-background-networking", "disable-component-update", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    driver = shutil.which("chromedriver")
    assert driver, "chromedriver is not installed"
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.execute_cdp_cmd("Network.enable", {})
        yield browser


class Operator:
    def __init__(self, browser, url, login=None):
        self.browser, self.url = browser, url
        headers = {"Authorization": f"Basic {b64encode(login.encode()).decode()}"} if login else {}
        browser.execute_cdp_cmd("Network.setExtraHTTPHeaders", {"headers": headers})
        self.http = httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60)

    def open(self, path):
        self.browser.get(f"{self.url}{path}")
        return self

    def texts(self, selector):
        """What is visible of each element. In one call, since the page may refresh itself."""
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText.trim())"
        return self.browser.execute_script(script, selector)

    def text(self, selector="main"):
        (text,) = self.texts(selector)
        return text

    def type(self, selector, text):
        self.browser.find_element(By.CSS_SELECTOR, selector).send_keys(text)

    def click(self, selector, text=""):
        script = """[...document.querySelectorAll(arguments[0])]
            .find(e => e.checkVisibility() && e.innerText.includes(arguments[1])).click()"""
        self.browser.execute_script(script, selector, text)

    def follow(self, selector, text=""):
        """Click, and wait for the next page."""
        self.browser.execute_script("window.left = true")
        self.click(selector, text)

        def arrived():
            with suppress(WebDriverException):
                return self.browser.execute_script("return !window.left && document.readyState == 'complete'")

        eventually(arrived, selector)
        return self

    def ask(self, request):
        self.click(f"#{request} summary")
        return self.follow(f"#{request} button")

    def rows(self, task, until=bool):
        """Return Flower's own rows of a task, oldest first, once they pass `until`."""
        rows = []

        def look():
            self.open(f"/tasks?task={task}")
            eventually(lambda: self.browser.execute_script(_SETTLED, task), "the table")
            rows[:] = reversed(self.browser.execute_script(_ROWS))
            return rows and until(rows)

        eventually(look, lambda: rows)
        return rows

    def cut_off(self):
        """Return the elements that would have to be scrolled sideways."""
        assert self.browser.execute_script("return innerWidth") == WIDTH
        return self.browser.execute_script(_CUT_OFF)

    def picture(self, name):
        """With TEST_FLOWER_SCREENSHOTS set to a folder, save the page there, light and dark."""
        if not (folder := os.environ.get("TEST_FLOWER_SCREENSHOTS")):
            return
        Path(folder).mkdir(parents=True, exist_ok=True)
        height = self.browser.execute_script("return document.body.scrollHeight + outerHeight - innerHeight")
        self.browser.set_window_size(WIDTH, min(height + 10, 2000))
        for theme in ("dark", "light"):
            self.browser.execute_script("document.documentElement.dataset.bsTheme = arguments[0]", theme)
            self.browser.execute_script("document.getAnimations().forEach(a => a.finish())")
            self.browser.save_screenshot(f"{folder}/{name}-{theme}.png")
        self.browser.set_window_size(WIDTH, 1000)

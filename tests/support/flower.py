"""Flower, and an operator at a browser that is 1280 px wide, or as wide as a phone."""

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

WIDTH, PHONE = 1280, 390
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
// On a phone, some of Flower's own tables and bars scroll within the page.
const scrolling = innerWidth > 500 ? 'svg' : '#workers-table_wrapper, .worker-tabs';
// DataTables sizes its heading before the rows give the page a scroll bar. The rows are what must fit.
const others = 'svg, svg *, input, .visually-hidden, .dataTables_scrollHead';
const parts = document.querySelectorAll(`main *:not(${others}, :is(${scrolling}), :is(${scrolling}) *)`);
const boxes = [document.documentElement, ...parts];
return boxes.filter(box => box.checkVisibility() && box.clientWidth > 0 && (
    box.scrollWidth > box.clientWidth + 2 || box.getBoundingClientRect().right > innerWidth + 1
)).map(box => box.outerHTML.slice(0, 200));
"""
# Text with less contrast than WCAG's 4.5 to 1, and controls that have no name.
_HARD_TO_READ = """
document.getAnimations().forEach(animation => animation.finish());
const pixel = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
const paint = colour => { pixel.fillStyle = colour; pixel.fillRect(0, 0, 1, 1); };
const light = () => [...pixel.getImageData(0, 0, 1, 1).data].slice(0, 3).map(part => part / 255)
    .map(part => part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part, n) => sum + part * [0.2126, 0.7152, 0.0722][n], 0.05);
const behind = box => box && (behind(box.parentElement), paint(getComputedStyle(box).backgroundColor));
const shown = [...document.querySelectorAll('body *:not(:disabled, .disabled, .visually-hidden)')]
    .filter(box => box.checkVisibility({visibilityProperty: true}) && box.getBoundingClientRect().height);
const hasText = box => [...box.childNodes].some(node => node.nodeType == 3 && node.data.trim());
const faint = shown.filter(hasText).filter(box => {
    behind(box);
    const back = light();
    paint(getComputedStyle(box).color);
    return Math.max(back / light(), light() / back) < 4.5;
});
const nameless = shown.filter(box => box.matches('a[href], button, summary, input, select, [role=img]') && !(
    box.ariaLabel || box.labels?.length || (!box.matches('select') && box.textContent.trim())
));
return [...faint, ...nameless].map(box => box.outerHTML.slice(0, 200));
"""
_REFRESH = """
const done = arguments[0], fetch = window.fetch;
window.fetch = (...asked) => {
    window.fetch = fetch;
    return fetch(...asked).then(async reply => {
        const text = await reply.text();
        return {ok: reply.ok, status: reply.status, text: async () => text};
    }).finally(() => setTimeout(done));
};
document.dispatchEvent(new Event('visibilitychange'));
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
        browser.set_script_timeout(120)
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

    def refresh(self):
        """Make the page refresh itself now, as it does when its tab is shown again."""
        self.browser.execute_async_script(_REFRESH)
        return self

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def press(self, *keys):
        webdriver.ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def look(self, width=WIDTH, theme="light", height=None):
        """Change the screen, and the theme that the system asks for."""
        screen = {"width": width, "height": height or (844 if width == PHONE else 860)}
        self.browser.execute_cdp_cmd(
            "Emulation.setDeviceMetricsOverride", screen | {"deviceScaleFactor": 1, "mobile": False}
        )
        wish = [{"name": "prefers-color-scheme", "value": theme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": wish})
        script = "return [innerWidth, document.documentElement.dataset.bsTheme ?? arguments[0]]"
        eventually(lambda: self.run(script, theme) == [width, theme])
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

    def search(self, words):
        """Return the rows that a search of the Steps tab finds."""
        self.run("$('#tasks-table').DataTable().search(arguments[0]).draw()", words)
        eventually(lambda: self.run(_SETTLED, words), "the table")
        return self.run(_ROWS)

    def cut_off(self):
        """Return the elements that would have to be scrolled sideways."""
        return self.browser.execute_script(_CUT_OFF)

    def hard_to_read(self):
        return self.run(_HARD_TO_READ)

    def picture(self, name):
        """With TEST_FLOWER_SCREENSHOTS set to a folder, save the page there in each width and theme."""
        if not (folder := os.environ.get("TEST_FLOWER_SCREENSHOTS")):
            return
        Path(folder).mkdir(parents=True, exist_ok=True)
        for width in (PHONE, WIDTH):
            for theme in ("dark", "light"):
                self.look(width, theme).save(Path(folder, f"{name}-{width}-{theme}.png"))

    def save(self, file, most_px=2400):
        width, height = self.run("return [innerWidth, document.body.scrollHeight]")
        theme = self.run("return document.documentElement.dataset.bsTheme ?? 'light'")
        self.look(width, theme, min(height, most_px))
        self.run("document.getAnimations().forEach(animation => animation.finish())")
        self.browser.save_screenshot(str(file))
        self.look(width, theme)

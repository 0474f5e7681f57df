"""A real browser, which fails on what no page may do."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support import program

HOSTILE = "<img src=//127.0.0.1:9/x onerror=alert(1)>\"'</text></svg><script>alert(2)</script> $a^$ {{7*7}}"
HOSTILE_NODE = "</text></svg><script>alert(3)</script>\"'$a^$"
PHONE, DESKTOP = {"width": 375, "height": 800}, {"width": 1100, "height": 900}
_QUIET = ["--disable-background-networking", "--disable-component-update"]
_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_SMALLEST_LABEL = """Math.min(99, ...[...document.querySelectorAll("svg text")].filter(text => text.checkVisibility())
    .map(text => [parseFloat(getComputedStyle(text).fontSize), text.getScreenCTM()])
    .map(([size, scale]) => size * Math.hypot(scale.a, scale.b)))"""
_NARROWEST_TEXT = """Math.min(999, ...[...document.querySelectorAll("td")]
    .filter(cell => cell.checkVisibility() && cell.innerText.length > 80).map(cell => cell.offsetWidth))"""


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=[*_QUIET, _ONLY_LOOPBACK])
        try:
            yield browser
        finally:
            browser.close()


class Tab:
    def __init__(self, browser, **options):
        self.page, self._trouble = browser.new_page(viewport=DESKTOP, **options), []
        self.page.on("request", self._note_request)
        self.page.on("console", lambda message: self._trouble.append(message.text))
        self.page.on("dialog", lambda dialog: (self._trouble.append(dialog.message), dialog.dismiss()))

    def open(self, url):
        self.page.goto(url)
        return self.checked()

    def follow(self, selector):
        with self.page.expect_navigation():
            self.page.locator(selector).first.click()
        return self.checked()

    def checked(self):
        """Fail on a request for anything else, an error, markup of the user's, or a page unfit for a phone."""
        page = self.page
        assert self._trouble == []
        assert page.locator("script, img, iframe").count() == 0
        for size in (PHONE, DESKTOP):
            page.set_viewport_size(size)
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
            assert page.evaluate(_SMALLEST_LABEL) >= 9
            assert page.evaluate(_NARROWEST_TEXT) >= 100
        return page

    def _note_request(self, request):
        if not (request.is_navigation_request() or request.url.startswith("data:")):
            self._trouble.append(request.url)

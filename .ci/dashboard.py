"""Uses the dashboard in Chromium as a person would, and has promtool check the metrics.

Usage: dashboard.py LOCKSTEP [FOLDER_FOR_SCREENSHOTS]     (needs chromedriver and promtool)
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.actions import interaction
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.support.wait import WebDriverWait

BINARY = Path(sys.argv[1]).resolve()
SCREENSHOTS = Path(sys.argv[2]).resolve() if len(sys.argv) > 2 else None
SEVEN = Path(__file__).with_name("seven.png")
MARKUP = "<img src=x>"
# In the pad's 280 x 280 pixels.
STROKES = {
    "7": [[(70, 60), (205, 60), (170, 130), (125, 230)]],
    "4": [[(105, 45), (70, 155), (215, 150)], [(180, 50), (172, 235)]],
    "3": [[(85, 65), (140, 45), (185, 75), (130, 135), (195, 175), (155, 228), (80, 215)]],
}


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            grpc, http = (f"127.0.0.1:{free.getsockname()[1]}" for free in (a, b))
        self.page = f"http://{http}/".replace("127.0.0.1", "localhost")
        self.environment = {"HOME": str(folder), "LOCKSTEP_LOG": "error", "LOCKSTEP_HTTP": http}
        self.environment |= {"LOCKSTEP_LISTEN": grpc, "LOCKSTEP_COORDINATOR": grpc}

    def start(self, *words):
        process = subprocess.Popen([BINARY, *words], cwd=self.folder, env=self.environment)
        self.processes.append(process)
        return process

    def worker(self, name, threads=1):
        return self.start("worker", "--threads", str(threads), "--name", name)

    def run(self, words):
        command = [BINARY, *words.split()]
        return subprocess.check_output(command, cwd=self.folder, env=self.environment, text=True)

    def json(self, words):
        return json.loads(self.run(f"{words} --json").splitlines()[-1])

    def check_metrics(self):
        metrics = subprocess.check_output(["curl", "-fsS", "--noproxy", "*", f"{self.page}metrics"])
        assert b"lockstep_job_step_seconds{" in metrics, metrics
        subprocess.run(["promtool", "check", "metrics"], input=metrics, check=True)


class Browser(webdriver.Chrome):
    def __init__(self, downloads):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        # It can reach nothing but this machine's own loopback.
        isolated = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost"]
        for flag in ["--headless", "--no-sandbox", "--disable-dev-shm-usage", *isolated]:
            options.add_argument(flag)
        options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        super().__init__(options, webdriver.ChromeService(shutil.which("chromedriver")))
        self.emulate(1280, "light")

    def emulate(self, width, scheme, height=900):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.look = (width, scheme)

    def all(self, selector):
        return self.find_elements("css selector", selector)

    def one(self, selector):
        return self.find_element("css selector", selector)

    def until(self, what, holds):
        wait = WebDriverWait(self, 120, 0.1, [StaleElementReferenceException])
        wait.until(lambda _: holds(), f"waited in vain for {what}")

    def says(self, selector, text):
        self.until(f"{text!r} in {selector}", lambda: text in self.one(selector).text)

    def has(self, selector, count):
        self.until(f"{count} of {selector}", lambda: len(self.all(selector)) == count)

    def draw(self, digit, pointer=interaction.POINTER_MOUSE):
        self.one("#clear").click()
        self.has("#label", 0)
        pad = self.one("#pad")
        self.execute_script("arguments[0].scrollIntoView({block: 'center'})", pad)
        actions = ActionBuilder(self, PointerInput(pointer, pointer), duration=20)
        for first, *rest in STROKES[digit]:
            actions.pointer_action.move_to(pad, first[0] - 140, first[1] - 140).pointer_down()
            for x, y in rest:
                actions.pointer_action.move_to(pad, x - 140, y - 140)
            actions.pointer_action.pointer_up()
        actions.perform()
        self.says("#label", digit)

    def shoot(self, name):
        if SCREENSHOTS:
            height = self.execute_script("return document.body.scrollHeight")
            self.emulate(*self.look, height)
            time.sleep(0.5)
            self.save_screenshot(SCREENSHOTS / f"{name}.png")
            self.emulate(*self.look)


def watch_a_job(cluster, browser):
    browser.get(cluster.page)
    browser.says("#empty", "no jobs")
    browser.says("#sign-in", "lockstep dashboard")
    cluster.worker("worker-1")
    job = cluster.json("submit quick --set epochs=1000 --spread all")["id"]
    browser.until("curves", lambda: len(browser.all("#loss .series circle")) >= 2)
    cluster.worker("worker-2")
    doomed = cluster.worker(MARKUP, threads=len(os.sched_getaffinity(0)))
    browser.has("#workers [data-state=working]", 3)
    browser.has("#workers .own", 8)
    browser.says("#workers", MARKUP)
    browser.says("#warnings", "3 worker(s) on the machine of worker-1")
    browser.says("#step", "transfer")
    cluster.check_metrics()
    doomed.kill()
    browser.says("#events", f"{MARKUP} is lost")
    for chart in ("loss", "accuracy", "throughput"):
        assert browser.all(f"#{chart} .series path") and browser.all(f"#{chart} .mark.lost")
        assert len(browser.all(f"#{chart} .mark.joined")) >= 2
    assert not browser.all("main img")
    browser.shoot("running")
    cluster.run(f"cancel {job}")
    browser.says("#headline", "cancelled")
    browser.has("#warnings p", 0)
    browser.says("#usage", "transfer")
    first_epoch = [cell.text for cell in browser.all("#usage tbody tr:last-child td")]
    assert first_epoch[:2] == ["1", "1"] and first_epoch[-1].endswith(" MiB"), first_epoch


def read_a_learning_curve(cluster, browser):
    cluster.run("data convert mnist --to npz --out digits.npz")
    data = (cluster.folder / "digits.npz").rename(cluster.folder / "<u>digits.npz").name
    flags = f"--data {data} --set steps=100 --set validation=0.1 --eval-every 10"
    job = cluster.json(f"submit softmax {flags} --wait")["job"]
    browser.says("#inputs", f"On {data} (70,000 samples, 52.34 MiB), with steps=100 validation=0.1")
    browser.has("#curve .series", 3)
    browser.has("#curve circle", 30)
    browser.says("#curve-legend", "training")
    assert not browser.all("main u")
    browser.shoot("curve")
    cluster.run(f"remove {job}")
    browser.until("a job without a curve", lambda: not browser.one("#learning").is_displayed())


def compare_a_sweep(cluster, browser):
    grid = "--set epochs=5 --sweep learning_rate=0.0005,0.006 --sweep hidden=[64],[256]"
    best = cluster.json(f"submit quick {grid} --wait")
    browser.has("#jobs [data-state=done]", 4)
    browser.says("#headline", best["fingerprint"])
    browser.says("#jobs tr:has(.best)", best["job"])
    browser.has("#accuracy .series", 4)
    browser.one("#jobs tbody tr:first-child .tick").click()
    browser.has("#accuracy .series", 3)
    browser.one("#jobs tbody tr:first-child .link").click()
    browser.says("#headline", "learning_rate=0.0005 hidden=[64]")
    assert not browser.one("#model").is_displayed(), "the model is shown without the key"
    return best


def use_the_model(cluster, browser, best):
    browser.get("about:blank")
    browser.get(cluster.run("dashboard").strip())
    browser.says("#model-name", best["job"])
    assert browser.current_url == cluster.page, "the key stays in the address"
    browser.one("#jobs [data-state=cancelled] .link").click()
    browser.says("#headline", "cancelled")
    assert best["job"] in browser.one("#model-name").text, "a job without a model shows the best"
    browser.one("[data-file='model.safetensors']").click()
    browser.until("the download", (cluster.folder / "model.safetensors").exists)
    own = cluster.json("eval model.safetensors")
    assert own["fingerprint"] == best["fingerprint"]

    browser.has("#weights canvas", 64)
    browser.has("#mistakes canvas", 48)
    cells = [int(cell.text.replace("·", "0")) for cell in browser.all(".matrix td")]
    assert cells == [count for row in own["confusion"] for count in row]
    browser.one("[data-label='4'][data-predicted='9']").click()
    captions = [caption.text for caption in browser.all("#mistakes figcaption")]
    assert captions == ["4 → 9"] * own["confusion"][4][9], captions
    browser.one("#mistakes-count button").click()

    drop = """const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(arguments[1])], "seven.png"));
        arguments[0].dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));"""
    browser.execute_script(drop, browser.one("#pad"), list(SEVEN.read_bytes()))
    browser.says("#label", "7")
    for digit in STROKES:
        browser.draw(digit)
    browser.shoot("light")
    assert browser.get_log("browser") == [], "the page has an error, or broke its own policy"
    browser.one("#picture").send_keys(str(cluster.folder / "model.safetensors"))
    browser.says("#prediction", "not a whole PNG")


def see_a_convolutions_filters(cluster, browser):
    job = cluster.json("submit cnn --set steps=30 --wait")["job"]
    browser.get(cluster.run("dashboard").strip())
    browser.says("#jobs", job[:6])
    next(row for row in browser.all("#jobs .link") if "cnn" in row.text).click()
    browser.says("#model-name", job)
    browser.has("#weights canvas", 16)
    assert browser.one("#weights canvas").get_attribute("width") == "5"
    browser.shoot("filters")


def look_on_a_phone_in_the_dark(browser):
    def brightness():
        colour = browser.one("body").value_of_css_property("background-color")
        return int(colour.split("(")[1].split(",")[0])

    assert brightness() > 200
    browser.emulate(1280, "dark")
    browser.draw("4")
    browser.shoot("dark")
    assert brightness() < 50
    browser.emulate(375, "dark")
    browser.draw("7", interaction.POINTER_TOUCH)
    width = "return document.documentElement.scrollWidth"
    browser.until("a page as narrow as the phone", lambda: browser.execute_script(width) == 375)
    browser.shoot("phone")
    browser.emulate(1280, "light")


def lose_the_coordinator(cluster, browser, coordinator):
    def is_reachable():
        return not browser.one("#offline").is_displayed()

    coordinator.send_signal(signal.SIGSTOP)
    browser.says("#offline", "cannot be reached")
    browser.shoot("unreachable")
    coordinator.send_signal(signal.SIGCONT)
    browser.until("its thaw", is_reachable)
    coordinator.kill()
    browser.says("#offline", "cannot be reached")
    cluster.start("coordinator")
    browser.until("its restart", is_reachable)
    browser.draw("3")
    cluster.run("token --rotate")
    browser.says("#sign-in", "Sign in")
    assert not browser.one("#model").is_displayed()
    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map(r => r.name)"
    )
    assert loaded and all(address.startswith(cluster.page) for address in loaded), loaded


def main():
    os.environ["no_proxy"] = "*"
    with tempfile.TemporaryDirectory() as folder, Browser(folder) as browser:
        cluster = Cluster(Path(folder))
        try:
            coordinator = cluster.start("coordinator", "--no-job")
            browser.until("the coordinator", lambda: any(cluster.folder.glob("**/tokens/[0-9]*")))
            watch_a_job(cluster, browser)
            read_a_learning_curve(cluster, browser)
            use_the_model(cluster, browser, compare_a_sweep(cluster, browser))
            look_on_a_phone_in_the_dark(browser)
            see_a_convolutions_filters(cluster, browser)
            lose_the_coordinator(cluster, browser, coordinator)
        except Exception:
            print(browser.one("body").text, *browser.get_log("browser"), sep="\n", file=sys.stderr)
            raise
        finally:
            for process in cluster.processes:
                process.kill()
                process.wait()
    print("dashboard: passed")


if __name__ == "__main__":
    main()

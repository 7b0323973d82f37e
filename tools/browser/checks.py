"""What the page must show. The checks follow one another, each on the state that the last left."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Locator, expect

from browser.scene import FIRST_DATA, GIB, KIB, MIB, NODE, Scene, bucket
from browser.tab import OVERVIEW, Tab
from harness.node import Settings
from harness.process import Failure, free_port

# It has no slash, so that it can be a file's name.
MARKUP = "<img src=x onerror=alert(1) class=injected>\"'&amp;<svg class=injected>"
DATASETS, HOSTS = 200, 2000
UNITS = {"B": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB, "µs": 1e-6, "ms": 1e-3, "s": 1, "%": 0.01}
CLOCK = re.compile(r"\d\d:\d\d:\d\d")


@contextmanager
def check(what: str, tab: Tab, *provoked: str) -> Iterator[None]:
    try:
        yield
        tab.must_be_clean(*provoked)
        expect(tab(".injected")).to_have_count(0, timeout=1)
    except AssertionError as error:
        raise Failure(f"{what}: {error}") from error
    print(f"ok   {what}", flush=True)


@contextmanager
def frozen(tab: Tab, **changes: Any) -> Iterator[Any]:
    """Holds the page on one real answer, but for `changes`, so that its values can be compared."""
    held: list[Any] = []

    def answer(route: Any) -> None:
        if not held:
            real = route.fetch(url=route.request.url.partition("?")[0]).json()
            held.append({**real, "version": "frozen", **changes})
        route.fulfill(json=held[0])

    tab.page.route(OVERVIEW, answer)
    expect(tab("#node")).to_contain_text("frozen")
    yield held[0]
    tab.page.unroute_all(behavior="wait")
    expect(tab("#node")).not_to_contain_text("frozen")


def shows(where: Locator, value: float) -> None:
    """The text is this value, to the three digits that the page gives."""
    text = where.inner_text()
    found = re.fullmatch(r"([\d.]+) ?(\w+|%)(/s)?", text)
    assert found, f"{text!r} is no figure"
    shown = float(found[1]) * UNITS[found[2]]
    assert abs(shown - value) <= value / 150, f"{text!r} for {value}"


def run(browser: Browser, scene: Scene, shots: Path | None) -> None:
    empty = scene.start_node("empty", Settings(256 * MIB, 64 * MIB, 0, 0, {}))
    tab = Tab(browser, f"http://127.0.0.1:{empty.admin_port}/", shots)
    with check("a node on loopback needs no token, and says that it is empty", tab):
        expect(tab("#headline")).to_have_text("Idle")
        expect(tab("#datasets")).to_contain_text("No datasets yet")
        expect(tab("#hosts")).to_contain_text("No host is connected")
        expect(tab("#figures .value")).to_have_text(["0 B/s", "–", "–", "0 B/s"])
        tab.shoot("empty")
    with check("a command that only the node's machine can use says so", tab):
        (scene.home / "one").mkdir()
        empty.command("dataset", "add", "one", str(scene.home / "one"))
        expect(tab.row("datasets", "one")).to_contain_text(f"mount 127.0.0.1:{empty.port}/one ")
        expect(tab("#loopback")).to_be_visible()
    tab.page.close()
    empty.stop()

    sizes = {f"warm/{MARKUP}{n}": 8 * MIB for n in range(4)}
    sizes |= {f"{MARKUP}/part{n}": 8 * MIB for n in range(4)} | {"cold/all": 64 * MIB}
    origin = scene.start_origin(sizes, delay=0.005)
    (folder := scene.home / MARKUP).mkdir()
    (folder / f"key{MARKUP}").write_text("listed")
    datasets = {"warm": bucket("warm"), "cold": bucket("cold"), "marked": bucket(MARKUP)}
    datasets |= {"folder": {"source": f"file://{folder}"}, "lost": bucket("lost", free_port())}
    datasets |= {f"z{n:03}": {"source": f"file://{scene.home}/one"} for n in range(DATASETS - 5)}
    node = scene.start_node(
        "node", Settings(2 * GIB, 64 * MIB, 2, 256 * MIB, datasets, public=True)
    )
    tab = Tab(browser, f"http://{NODE}:{node.admin_port}/", shots)

    with check("another machine needs the token, which lasts for the tab", tab, "401"):
        expect(tab("#login")).to_be_visible()
        tab.log_in("0" * 64)
        expect(tab("#refusal")).to_have_text("The node refused that token.")
        expect(tab("#board")).to_be_hidden()
        tab.shoot("locked")
        tab.log_in(scene.token)
        expect(tab("#link")).to_have_text("Live")
        tab.page.reload()
        expect(tab("#link")).to_have_text("Live")
        assert scene.token not in str(tab.page.context.storage_state()) + tab.page.url

    with check("warmth, preloads and a host's total are what was fetched and read", tab):
        node.command("preload", "warm", "--wait", "--pin")
        node.command("preload", "marked", "part0", "--wait")
        warm = node.dataset("warm")["nqn"]
        counted = scene.connect("192.0.2.11", f"nqn.{MARKUP}\u202e", warm)
        for _ in range(7):
            counted.read(FIRST_DATA, MIB)
        reader = scene.connect("192.0.2.12", "nqn.2026-12.example:reader", warm)
        reading = scene.keep_reading(reader, 32 * MIB, 128 * KIB, lambda: 0.05)
        expect(tab.row("datasets", "/warm/")).to_contain_text("100%32 MiB of 32 MiB · 4 files")
        expect(tab.row("datasets", "mnt/marked")).to_contain_text("25%8 MiB of 32 MiB")
        expect(tab.row("preloads", "warm")).to_contain_text("32 MiB · 4 filesdone pinned")
        expect(tab.row("hosts", "192.0.2.11").locator("td").last).to_have_text("7 MiB")
        expect(tab("#drives .badge")).to_have_text(["online", "online"])
        expect(tab("#cores tbody tr")).to_have_count(len(node.status()["cores"]))

    with check("markup in sources, keys, globs, errors and host names stays text", tab):
        (folder / f"key{MARKUP}").write_text("changed since")
        node.command("preload", "folder", f"key{MARKUP}")
        expect(tab.row("preloads", "folder").locator(".fault")).to_contain_text("onerror=alert(1)")
        expect(tab.row("preloads", "folder").locator("code")).to_have_text(f"key{MARKUP}")
        shutil.rmtree(folder)
        node.refused("dataset", "refresh", "folder")
        expect(tab.row("datasets", "mnt/folder").locator(".fault")).to_contain_text("<img%20src")
        expect(tab.row("datasets", "mnt/marked")).to_contain_text(MARKUP.replace(" ", "%20"))
        expect(tab.row("hosts", "192.0.2.11")).to_contain_text(f"nqn.{MARKUP}\\u{{202e}}")
        expect(tab("#alerts")).to_contain_text("Not served: lost")

    under_load(tab)
    by_hand(tab)

    with check("reads that wait for the origin change the verdict", tab):
        origin.pause()
        cold = scene.connect("192.0.2.13", "nqn.2026-12.example:cold", node.dataset("cold")["nqn"])
        missing = scene.keep_reading(cold, 64 * MIB, 128 * KIB, lambda: 0.05)
        expect(tab("#headline")).to_have_text("Storage is the limit: cold misses")
        expect(tab("#chart-queues .legend")).to_contain_text("At origin 1")
        origin.resume()
        expect(tab("#chart-misses .empty")).to_have_count(0)
        expect(tab("#origin .value")).not_to_have_text("0 B/s")
        tab.shoot("cold")
        missing.set()

    with check(f"{DATASETS} datasets and {HOSTS} hosts can be paged, sorted and searched", tab):
        for n in range(HOSTS - 3):
            scene.connect(f"198.18.{n // 250}.{n % 250 + 2}", f"nqn.crowd:{n}.", warm)
        expect(tab("#hosts .count")).to_have_text(f"200 of {HOSTS:,}")
        expect(tab("#hosts tbody tr").first).to_contain_text("192.0.2.1")
        expect(tab.row("datasets", "/warm/").locator("td").nth(4)).to_have_text(f"{HOSTS - 1:,}")
        tab.page.get_by_label("Filter hosts").fill("CROWD:1990.")
        expect(tab("#hosts tbody th")).to_have_text(["198.18.7.242nqn.crowd:1990."])
        expect(tab("#datasets .count")).to_have_text(str(DATASETS))
        tab("#datasets").get_by_role("button", name="Next").click()
        expect(tab("#datasets tbody th").first).to_contain_text("z007")
        tab("#datasets").get_by_role("button", name="Warmth").click()
        expect(tab("#datasets tbody th").first).to_contain_text("warm")
        tab.page.get_by_label("Filter datasets").fill("z19")
        expect(tab("#datasets .count")).to_have_text(f"5 of {DATASETS}")
        assert tab("*").count() < 3000
        for field in tab("[type=search]").all():
            field.clear()

    with check("a node that stops is not shown as live, nor its restart", tab, "net::ERR", "503"):
        reading.set()
        node.stop()
        expect(tab("#link")).to_have_text("Disconnected")
        expect(tab("#headline")).to_contain_text("No verdict")
        expect(tab("#notice")).to_contain_text(CLOCK)
        tab.shoot("disconnected")
        node.start()
        expect(tab("#notice")).to_contain_text("The node restarted")
        expect(tab("#headline")).to_have_text("Idle")
        expect(tab("#throughput .value")).to_have_text("0 B/s")
        assert not re.search(r"NaN|undefined|Infinity|>-\d", tab("main").inner_html())
        tab.shoot("restarted")


def under_load(tab: Tab) -> None:
    with check("the figures, and the values under the pointer, are the node's", tab):
        expect(tab("#headline")).to_have_text("Storage is keeping up")
        expect(tab("#hit-ratio .value")).to_have_text("100%")
        with frozen(tab) as overview:
            now, last = overview["now"], overview["history"][-1]
            assert now["read_bytes"] > 0
            shows(tab("#throughput .value"), now["read_bytes"])
            shows(tab("#latency .value"), now["read_p99"])
            plot = tab("#chart-datasets .plot")
            plot.hover(position={"x": plot.evaluate("it => it.clientWidth") - 2, "y": 50})
            expect(plot.locator(".tip p")).to_have_text(CLOCK)
            expect(plot.locator(".tip span")).to_have_text("warm")
            shows(plot.locator(".tip b"), last["read_bytes"])
            tab.shoot("loaded")
            tab.page.mouse.move(0, 0)
            plot.press("End")
            plot.press("ArrowLeft")
            shows(plot.locator(".tip b"), overview["history"][-2]["read_bytes"])
            expect(tab("#spoken")).to_contain_text("warm")
            expect(tab("#chart-latency .legend")).to_have_text("Hits 100%Misses 0%")

    # No drive here reports its health, so this part of the answer is staged.
    health = {"celsius": 71, "worn_percent": 12, "spare_percent": 4, "media_errors": 3}
    drive: dict[str, Any] = {"path": MARKUP, "state": "failed", "health": health}
    drive["warnings"] = ["low spare"]
    drive |= dict.fromkeys(["size_bytes", "used_bytes", "read_rate", "write_rate", "errors"], 0)
    staged = frozen(tab, ready=False, drives=[drive])
    with check("a starting node and an ailing drive are named", tab), staged:
        expect(tab("#link")).to_have_text("Starting")
        expect(tab("#drives tbody")).to_contain_text(f"{MARKUP}failedlow spare")
        expect(tab("#drives tbody")).to_contain_text("71 °C · 12% worn4% spare · 3 media errors")


def by_hand(tab: Tab) -> None:
    page = tab.page
    with check("the mount command names the node, and is copied over plain HTTP", tab):
        assert page.evaluate("navigator.clipboard") is None
        page.get_by_label("Copy the command that mounts warm").press("Enter")
        expect(tab("#spoken")).to_have_text("Copied")
        field = page.get_by_label("Filter datasets")
        field.press("Control+v")
        expect(field).to_have_value(f"forebay mount {NODE}/warm /mnt/warm")
        field.clear()

    with check("the theme follows the system until it is chosen", tab):
        light, dark = "rgb(243, 245, 247)", "rgb(12, 17, 23)"
        expect(tab("body")).to_have_css("background-color", light)
        page.emulate_media(color_scheme="dark")
        expect(tab("body")).to_have_css("background-color", dark)
        tab.shoot("dark")
        page.get_by_role("button", name="Light", exact=True).click()
        page.reload()
        expect(tab("body")).to_have_css("background-color", light)

    with check("the page fits a phone, and shows a longer time on request", tab):
        page.get_by_role("button", name="15 min", exact=True).click()
        expect(tab("#chart-datasets")).to_contain_text("−15 min")
        page.get_by_role("button", name="1 min", exact=True).click()
        for width in 360, 820, 1360:
            page.set_viewport_size({"width": width, "height": 900})
            expect(tab("html")).to_have_js_property("scrollWidth", width)
            tab.shoot(f"width-{width}")

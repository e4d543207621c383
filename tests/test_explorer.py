"""The routing explorer, in Python and in JupyterLab."""

import re
import shutil
from html import unescape

import polars as pl
import pytest
from browser import click_cell, lab_page, open_tab
from helpers import write_jsonl
from playwright.sync_api import expect

from analysis_lib.core.errors import InputError
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.joining import label_routing
from analysis_lib.routing.stats.simulation import simulate_routing
from analysis_lib.routing.store import RoutingStore
from analysis_lib.widgets import RoutingExplorer
from analysis_lib.widgets.routing_views import VIEWS

TEXT = '<script>window.hacked = 1</script><img src=x onerror="window.hacked = 1"> costs $5 or $\\frac 6 &amp; 鶴 🙂'
LABELS = ['<b>"$x^$', "鶴🙂"]


@pytest.fixture(scope="module")
def awkward(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    spans = [{"start": 0, "end": 40, "label": LABELS[0]}, {"start": 40, "end": len(TEXT), "label": LABELS[1]}]
    records = [{"idx": f"<i>{n}", "cot": TEXT + " more" * 150 * n, "spans": spans} for n in range(6)]
    capture(model_dir, write_jsonl(folder / "in.jsonl", records), folder / "capture")
    analyse_routing(folder / "capture", out=folder / "routing")
    return folder


def click(explorer, **message):
    explorer._board.panels["map"]._handle_custom_msg(message, [])
    assert explorer._board.saving.status.html == '<p class="wb-status"></p>'


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("view", VIEWS)
def test_every_view_is_a_frame_and_a_figure_whatever_the_text(awkward, tmp_path, view):
    explorer = RoutingExplorer(awkward / "routing")
    explorer.select(label=LABELS[0], beside=LABELS[1], view=view)
    assert "<script" not in (html := explorer._board.panels[view].html) and LABELS[0] not in html and len(html) > 200
    explorer.save(view, tmp_path / "figure.pdf")
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
    assert len(pl.read_csv(tmp_path / "figure.csv")) == (12 if view == "specialists" else len(explorer.frame(view)))


def test_the_chain_has_the_stored_slots_across_its_pages(awkward):
    explorer, stored = RoutingExplorer(awkward / "capture"), RoutingStore(awkward / "capture")["<i>2"]
    explorer.select(layer=2, expert=3, record="<i>2")
    pages = []
    for position in range(0, len(stored.topk_ids), 400):
        click(explorer, position=position)
        pages.append(explorer.frame("chain"))
    chain = pl.concat(pages)
    assert len(pages) > 1 and "".join(chain["token"]) == stored.text
    assert [set(row) for row in chain.select("expert_0", "expert_1").rows()] == [
        set(row) for row in stored.topk_ids[:, 2].tolist()
    ]
    assert chain["gate"].drop_nulls().to_list() == stored.topk_gates[:, 2][stored.topk_ids[:, 2] == 3].tolist()
    explorer.select(record="<i>0", view="chain")
    tokens = re.findall(r"<span [^>]*>([^<>]*)</span>", explorer._board.panels["chain"].html)
    assert "".join(map(unescape, tokens)) == TEXT
    assert explorer.frame("chain")["position"][0] == 0


def test_saving_replaces_a_figure_but_no_other_table(awkward, tmp_path):
    explorer, table = RoutingExplorer(awkward / "routing"), (awkward / "routing/specialists.csv").read_bytes()
    explorer.save("tokens", tmp_path / "figure.svg")
    explorer.save("map", tmp_path / "figure.png")
    with pytest.raises(InputError, match="would be replaced"):
        explorer.save("specialists", awkward / "routing/specialists.pdf")
    assert (awkward / "routing/specialists.csv").read_bytes() == table and len(
        pl.read_csv(tmp_path / "figure.csv")
    ) == 32


def test_the_table_sorts_and_starts_again_from_its_top():
    explorer = RoutingExplorer(simulate_routing(0))
    click(explorer, row=24)
    click(explorer, sort="q_value", descending=False)
    assert explorer.frame("specialists")["q_value"].drop_nulls().is_sorted()
    assert "Rows 1 to 12 of 32" in explorer._board.panels["specialists"].html


def test_another_store_is_shown_with_this_ones_labels_and_groups(captured, model_dir, tmp_path):
    capture(model_dir, out=tmp_path / "narrow", dtype="bfloat16")
    options = {"label_field": "is_correct", "group_field": "topic"}
    explorer = RoutingExplorer(label_routing(captured, **options), other=tmp_path / "narrow")
    explorer.select(label="is_correct=true", view="comparison")
    alone = RoutingExplorer(label_routing(tmp_path / "narrow", **options))
    alone.select(label="is_correct=true")
    assert explorer.frame("comparison").filter(side="the other store").drop("side").equals(alone.frame("map"))
    assert not alone.frame("map").equals(explorer.frame("map"))
    assert "The stores share 9" in explorer._board.panels["comparison"].html


def test_every_tab_answers_with_no_labels_or_no_store(model_dir, tmp_path):
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", [{"cot": "Two words"}]), tmp_path / "capture")
    analyse_routing(tmp_path / "capture", out=tmp_path / "routing")
    shutil.rmtree(tmp_path / "capture")
    explorer = RoutingExplorer(tmp_path / "routing")
    for view in VIEWS:
        click(explorer, view=view)
    assert "no labels" in explorer._board.panels["specialists"].html
    with pytest.raises(InputError, match="cannot be opened"):
        explorer.frame("chain")


@pytest.mark.slow
def test_lab_opens_the_samples_and_the_views_are_linked(tmp_path):
    with lab_page(tmp_path, "routing") as page:
        click_cell(page.locator(".wb-cells").first, 15, 3, (24, 32))
        expect(page.locator(".wb-expert")).to_contain_text("Layer 15 expert 3 ")
        page.get_by_label("Label", exact=True).select_option("plan")
        expect(page.locator(".wb-map b").first).to_have_text("Risk difference: plan")

        page.locator(".wb-panel th", has_text="Layer").click()
        first_row = page.locator(".wb-panel tbody tr").first
        expect(first_row.locator("td").nth(1)).to_have_text("0")
        first_row.click()
        expect(page.locator(".wb-expert")).to_contain_text("Layer 0 expert")

        open_tab(page, "Expert")
        marked = page.locator(".wb-panel mark").first
        token = marked.text_content()
        marked.click()
        expect(page.locator(".wb-found")).to_have_text(token)
        assert page.locator(".wb-found").get_attribute("title").count("expert ") == 8

        page.get_by_text("Save figure and CSV").click()
        expect(page.locator(".wb-status")).to_contain_text("Saved", timeout=60_000)
        page.get_by_text("Save figure and CSV").click()
        expect(page.locator(".wb-status")).to_contain_text("already exists")
    assert "gate_7" in pl.read_csv(tmp_path / "figure.csv").columns


@pytest.mark.slow
def test_lab_opens_a_run_and_shows_its_text_as_text(awkward, tmp_path):
    with lab_page(tmp_path, "routing", awkward / "routing") as page:
        open_tab(page, "Chain")
        expect(page.locator(".wb-text b")).to_have_text(LABELS)
        assert "".join(page.locator(".wb-text span").all_text_contents()) == TEXT
        for tab, shown in [("Expert", "mark"), ("Co-activation", ".wb-beside"), ("Side by side", ".wb-beside")]:
            open_tab(page, tab)
            expect(page.locator(f".wb-panel {shown}:visible").first).to_be_visible()
        assert page.evaluate("window.hacked") is None and page.locator(".wb-panel mjx-container").count() == 0

"""The routing explorer, in Python and in JupyterLab."""

import re
import shutil
from base64 import b64encode
from html import unescape

import nbformat
import polars as pl
import pytest
from browser import click_cell, lab_page, open_tab
from bs4 import BeautifulSoup
from helpers import write_jsonl
from IPython.core.formatters import DisplayFormatter
from matplotlib.image import imread
from playwright.sync_api import expect

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.core.plots import new_figure, save_figure
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.effect_plots import plot_specialists
from analysis_lib.routing.joining import label_routing
from analysis_lib.routing.stats.simulation import simulate_routing
from analysis_lib.routing.store import RoutingStore
from analysis_lib.runner.lab import copy_explorer
from analysis_lib.runner.reports import report_html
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
    label, beside = reversed(LABELS) if view == "onset" else LABELS  # only the second begins inside a chain
    explorer.select(label=label, beside=beside, view=view)
    assert "<script" not in (html := explorer._board.panels[view].html) and LABELS[0] not in html and len(html) > 200
    assert explorer.figure(view)._repr_png_()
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
    with pytest.warns(UserWarning, match="specialists.figure.csv"):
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


def cells_of(html):
    return [[unescape(cell) for cell in re.findall("<td>(.*?)</td>", row)] for row in html.split("<tr")[2:]]


def test_the_table_follows_the_measure_and_shows_plain_numbers():
    explorer = RoutingExplorer()
    for _, measure in explorer._board.choices["measure"][::-1]:
        click(explorer, sort="layer", descending=False, row=24)
        explorer.select(measure=measure)
        values, html = explorer.frame("specialists")[measure].drop_nulls(), explorer._board.panels["specialists"].html
        assert values.is_sorted(descending=True) and "Rows 1 to 12" in html and "▼" in html
        assert values[0] == explorer.frame("map")["rate" if measure == "load" else measure].max()
        assert not re.search(r"\de-\d|\.\d{4}|nan", str(cells_of(html)))


def test_groups_add_up_to_the_table_and_leave_the_held_out_alone(tmp_path):
    analyse_routing(sample_path("capture"), out=tmp_path, group_field="topic", holdout=0.3)
    explorer = RoutingExplorer(tmp_path)
    explorer.select(label="plan", layer=10, expert=28, view="groups")
    groups, held_out = explorer.frame("groups"), set(explorer.analysis.summary["held_out"])
    assert held_out and set(groups["group"]) == explorer.analysis.labelled.groups.keys() - held_out
    on, off = ((groups[f"rate_{s}"] * groups[f"tokens_{s}"]).sum() / groups[f"tokens_{s}"].sum() for s in ("on", "off"))
    row = explorer.frame("map").filter(layer=10, expert=28).row(0, named=True)
    assert (on, on - off) == pytest.approx((row["rate"], row["risk_difference"]))
    assert [cells[0] for cells in cells_of(explorer._board.panels["groups"].html)] == groups["group"].to_list()
    explorer.select(view="chain")
    assert f"of group {explorer.frame('chain')['group'][0]}." in explorer._board.panels["chain"].html
    assert "(group " in explorer._board.controls["record"].label


def test_groups_with_one_side_have_no_difference(tmp_path):
    explorer = RoutingExplorer(label_routing(sample_path("capture"), label_field="is_correct"))
    explorer.select(view="groups")
    groups = explorer.frame("groups")
    assert groups["difference"].is_null().all() and (groups["rate_on"].is_null() ^ groups["rate_off"].is_null()).all()
    assert "No group has tokens both on and off" in explorer._board.panels["groups"].html
    explorer.save("groups", tmp_path / "groups.png")


def test_a_saved_figure_says_what_it_shows(tmp_path):
    explorer = RoutingExplorer()
    explorer.select(label="plan", layer=10, expert=28, record="tank", beside="verify")
    subjects = dict.fromkeys(["map", "specialists"], "Label “plan”") | {"coactivation": "Layer 10"}
    subjects |= dict.fromkeys(["tokens", "contexts"], "Layer 10, expert 28") | {"comparison": "verify"}
    subjects |= dict.fromkeys(["groups", "onset"], "Label “plan”, layer 10, expert 28")
    subjects["chain"] = "Layer 10, expert 28, record tank"
    for view in VIEWS:
        explorer.save(view, tmp_path / "figure.svg")
        assert f">{subjects[view]}<" in (tmp_path / "figure.svg").read_text(), view


@pytest.mark.parametrize("place", ["outside lower center", "outside right center", "upper left"])
def test_a_legend_fits_the_saved_figure(tmp_path, place):
    figure, axes = new_figure(pl.DataFrame({"x": [1]}), "Title")
    for name in ("The first of three long names", "The second, which is as long", "The third"):
        axes.plot([0, 1], label=name)
    (axes if place == "upper left" else figure).legend(loc=place, ncols=3, frameon=False)
    save_figure(figure, tmp_path / "figure.png")
    pixels = imread(tmp_path / "figure.png")
    assert (pixels[:, [0, 1, -2, -1]] == 1).all() and (pixels[[0, -1]] == 1).all()


def test_long_row_names_do_not_push_an_axis_name_off_the_figure(tmp_path):
    rows = RoutingExplorer(simulate_routing(0)).frame("specialists").head(5)
    save_figure(plot_specialists(rows.with_columns(label=pl.lit("uncertainty_management"))), tmp_path / "figure.png")
    assert (imread(tmp_path / "figure.png")[:, -3:] == 1).all()


def test_a_figure_in_a_report_has_its_finding_as_alternative_text():
    figure, axes = new_figure(pl.DataFrame({"x": [1]}), 'A "<b>" rises')
    axes.set_xlabel("Step")
    data, metadata = DisplayFormatter().format(figure)
    shown = nbformat.v4.new_output("display_data", {"image/png": b64encode(data["image/png"]).decode()})
    shown.metadata = metadata
    page = report_html(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=[shown])]), "report")
    assert BeautifulSoup(page, "html.parser").img["alt"] == 'A "<b>" rises. Across: Step'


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
        for tab, shown in [
            ("Expert", "mark"),
            ("Onset", ".wb-onset"),
            ("Co-activation", ".wb-beside"),
            ("Side by side", ".wb-beside"),
        ]:
            open_tab(page, tab)
            expect(page.locator(f".wb-panel {shown}:visible").first).to_be_visible()
        assert page.evaluate("window.hacked") is None and page.locator(".wb-panel mjx-container").count() == 0


@pytest.mark.slow
def test_the_printed_url_opens_the_notebook_of_its_folder_and_the_keyboard_works(awkward, tmp_path):
    copy_explorer("routing", [awkward / "routing"], tmp_path)
    with lab_page(tmp_path, "routing", sample_path("capture")) as page:
        assert "explore_routing_2.ipynb" in page.url
        chosen, keys = page.locator(".wb-expert"), page.keyboard
        page.get_by_label("Layer", exact=True).select_option("1")
        page.get_by_label("Expert", exact=True).first.select_option("5")
        expect(chosen).to_contain_text("Layer 1 expert 5 ")
        page.get_by_label("Expert", exact=True).first.focus()
        for key in ["Tab", "ArrowUp", "ArrowUp", "ArrowRight", "ArrowRight", "ArrowRight"]:
            keys.press(key)
        expect(chosen).to_contain_text("Layer 0 expert 8 ")
        keys.press("ArrowDown")
        expect(chosen).to_contain_text("Layer 1 expert 8 ")
        expect(page.get_by_alt_text("peaks at layer")).to_be_focused()

        page.locator(".wb-panel th", has_text="Label").focus()
        for key in ["Tab", "Enter"]:
            keys.press(key)
        expect(page.locator(".wb-panel th", has_text="Layer ▲")).to_be_focused()
        rows = page.locator(".wb-panel tbody tr")
        second = f"Layer 0 expert {rows.nth(1).locator('td').nth(2).text_content()} "
        rows.first.focus()
        for key in ["ArrowDown", "ArrowDown", "ArrowUp", " "]:
            keys.press(key)
        expect(chosen).to_contain_text(second)
        expect(page.locator(".wb-chosen")).to_be_focused()
        page.get_by_role("button", name="Next", exact=True).focus()
        for first in (13, 25):
            keys.press("Enter")
            expect(page.get_by_text(f"Rows {first} to")).to_be_visible()

        open_tab(page, "Groups")
        expect(page.locator(".wb-groups")).to_contain_text(second)
        page.locator(".wb-panel tbody tr:visible").first.press("Enter")
        expect(page.get_by_text("of group")).to_be_visible()

"""`explain --html`. The tests marked `full` open the page in Chromium."""

import re
import shutil

import onnx
import pytest

import graphshard
from graphshard import InputError
from graphshard.format.sharded import ShardedModel
from graphshard.report.layers import LayerInfo, layer_tree
from graphshard.report.why import Teller
from tests.harness import make_model, shard

NAMES = [
    "</script><script>window.hit = 1</script>",
    '<img src="x.png" onerror="window.hit = 1">',
    '"it\'s" <!-- &amp; café 層',
    "{{ 7*7 }} {% raw %} ${x} {detail}",
]
BLOCK = (
    "h{0} = MatMul(x{0}, up{0}) a{0} = Relu(h{0}) p{0} = MatMul(a{0}, down{0}) x{1} = Tanh(p{0})"
)


def stack(count, modules=False):
    """MLPs of width 6, one after another."""
    inputs = "".join(f", float[4, 6] up{at}, float[6, 4] down{at}" for at in range(count))
    nodes = " ".join(BLOCK.format(at, at + 1) for at in range(count))
    text = f'g (float[n, 4] x0{inputs}) => (float[n] y) {{ {nodes} square = Einsum <equation = "bi,bj->bij"> (x{count}, x{count}) y = Det(square) }}'
    model, _ = make_model(text, re.findall(r"(?:up|down)\d+", inputs), sizes={"n": 2})
    for at, node in enumerate(model.graph.node[:-2] if modules else []):
        node.name = f"/layers.{at // 4}/{['up', 'act', 'down', 'out'][at % 4]}/{node.op_type}"
    model.graph.node[-2].name = "/Einsum"
    return model


def write(sharded, path, **options):
    graphshard.explain(sharded.model.path, html=path, **options)
    return path


def outline(layers):
    return [
        (layer.name, len(layer.repeats), *outline(layer.members))
        for layer in layers
        if isinstance(layer, LayerInfo)
    ]


def tree(sharded):
    tensors = list(Teller(ShardedModel.load(sharded.model.path)).tensors.values())
    layers = layer_tree(tensors, lambda tensor: ())
    assert sorted(t.name for layer in layers for t in layer.tensors()) == sorted(
        t.name for t in tensors
    )
    return outline(layers)


def test_layers_fold_by_module_unless_they_are_split_otherwise():
    sharded = shard(stack(5, modules=True), "a=2", "up[0134]=_,a")
    assert tree(sharded) == [
        ("inputs", 0),
        ("model", 0, ("layers", 0, ("layers.0", 3), ("layers.2", 0))),
    ]


def test_layers_fold_by_structure_without_modules():
    assert tree(shard(stack(5), "tp=2"))[1] == ("model", 0, ("block 0", 4), ("end", 0))


def test_imbalance_is_called_out_by_place_in_a_mesh_of_1024(tmp_path):
    sharded = shard(stack(1), "dp=256,tp=4")
    text = write(sharded, tmp_path / "page.html", dims={"n": 512}).read_text(encoding="utf-8")
    assert "on 768 ranks (tp 0-2)" in text
    assert text.count('title="rank ') == 2 * 1024
    even = write(shard(stack(1), "dp=2"), tmp_path / "page.html").read_text(encoding="utf-8")
    assert "spread evenly" in even


def test_collectives_are_ordered_by_the_time_that_the_cluster_takes(tmp_path):
    sharded = shard(stack(3), "dp=2,tp=2")
    (slow := tmp_path / "slow.toml").write_text(
        "ranks_per_host = 2\n[between_hosts]\nlatency = 1.0"
    )

    def order(**options):
        page = write(sharded, tmp_path / "page.html", **options).read_text(encoding="utf-8")
        return re.findall(r"<b>(\d+ × \w+)</b>", page)

    assert order() == ["3 × AllReduce", "1 × AllGather"]
    assert order(cluster=slow) == ["1 × AllGather", "3 × AllReduce"]


def test_the_page_replaces_nothing_that_it_is_made_from(tmp_path):
    sharded = shard(stack(1), "tp=2")
    for path in sharded.model.files:
        with pytest.raises(InputError, match="same file"):
            write(sharded, path)
    (page := tmp_path / "page.html").write_text("earlier")
    with pytest.raises(InputError, match="near names"):
        write(sharded, page, why="upp0")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_the_heat_map_starts_at_zero_and_replicas_count_in_the_mean(tmp_path):
    def page(*plan):
        path = write(shard(stack(1), *plan), tmp_path / "page.html", dims={"n": 16})
        return path.read_text(encoding="utf-8")

    # Six columns over four ranks: one has twice the work of another, but none has none.
    flops = re.findall(r'<i class="s(\d)" title', page("a=4", "up0=_,a"))[4:]
    assert flops[0] == "7"
    assert "3" <= min(flops) < "7"
    weights = r"Weights on the largest rank.*?</b> ([\d.]+%).*?the mean over ranks is ([\d.]+%)"
    largest, mean = re.search(weights, page("dp=2,tp=2"), re.S).groups()
    assert largest == mean
    assert float(mean[:-1]) >= 50


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a page, which must then ask for nothing and complain of nothing."""
    context = browser.new_context(offline=True, color_scheme="dark")
    tab, events, opened = context.new_page(), [], []
    tab.on("request", lambda request: events.append(request.url))
    tab.on("console", lambda message: events.append(message.text))
    tab.on("pageerror", events.append)

    def open_page(path):
        opened.append(path.as_uri())
        tab.goto(path.as_uri())
        return tab

    yield open_page
    context.close()
    assert events == opened


def shown(tab, selector):
    return tab.locator(selector).filter(visible=True).all_text_contents()


@pytest.mark.full
def test_names_stay_text(visit, tmp_path):
    model = stack(1)
    renamed = dict(zip(["up0", "h0", "p0", "square"], NAMES, strict=True))
    for node, name in zip(model.graph.node, [*NAMES, "outer", NAMES[1] + "!"], strict=True):
        node.name = name
        for names in node.input, node.output:
            names[:] = [renamed.get(each, each) for each in names]
    model.graph.initializer[0].name = NAMES[0]
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = NAMES[1]
    onnx.save(model, source := tmp_path / "in.onnx")
    out = tmp_path / "<img onerror='hit=1'> é.onnx"
    graphshard.rewrite(source, out, mesh="a=2", shard={NAMES[0]: "_,a", NAMES[3]: "_,a,_"})
    graphshard.explain(out, html=tmp_path / "page.html")

    tab = visit(tmp_path / "page.html")
    assert shown(tab, "h1") == [out.name]
    assert set(NAMES) <= set(shown(tab, ".row button"))
    assert NAMES[2] in shown(tab, "#communication button")
    assert shown(tab, "#fallbacks button") == [NAMES[1] + "!"]
    tab.locator("#layers").get_by_role("button", name=NAMES[2]).click()
    assert shown(tab, "dialog li button") == [NAMES[2], "a0", NAMES[1], NAMES[0]]
    assert f"entry {NAMES[0]}=_,a" in tab.inner_text("dialog")
    assert tab.evaluate("[window.hit, document.images.length, document.scripts.length]") == [
        None,
        0,
        2,
    ]


@pytest.mark.full
def test_the_policy_stops_a_script_that_is_not_the_pages_own(browser, tmp_path):
    page = write(shard(stack(1), "tp=2"), tmp_path / "page.html")
    page.write_bytes(page.read_bytes().replace(b"<main>", b"<main><script>hit = 1</script>"))
    tab = browser.new_page()
    tab.goto(page.as_uri())
    assert tab.evaluate("[window.hit, document.scripts.length]") == [None, 3]


@pytest.mark.full
def test_a_real_model_by_keyboard_alone(visit, corpus, tmp_path):
    sharded = shard(corpus("smollm2") / "model.onnx", "tp=2")
    tab = visit(write(sharded, tmp_path / "page.html"))
    folded = shown(tab, ".row")
    assert 50 < len(folded) < 200 < 2000 < tab.locator(".row").count()
    assert shown(tab, "#communication b")[0] == "61 × AllReduce"

    tab.keyboard.press("/")
    tab.keyboard.insert_text("LAYERS.17.mlp.up_proj.weight")
    assert shown(tab, ".row .spec") == ["[576, 1536:tp]"]
    for _ in range(20):
        if not tab.evaluate("document.activeElement.matches('.row button')"):
            tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")
    assert "the strategy of tp splits the width" in tab.inner_text("dialog")
    tab.keyboard.press("Escape")
    assert not tab.is_visible("dialog")

    tab.fill("#filter", "")
    assert shown(tab, ".row") == folded
    tab.select_option("#only", label="Communicated")
    assert len(shown(tab, ".row")) == 62

    def brightness():
        colour = tab.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0])

    dark = brightness()
    tab.press("#theme", "Enter")
    assert dark < 50 < 200 < brightness()

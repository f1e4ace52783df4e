import ast
import re
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.config import SigmoidConfig
from torch import randn

import xnnconfigs
from tests.helpers import export, folder_of, plugin, registry
from xnnconfigs import PluginError, Registry, lowering, rewrite
from xnnconfigs.core import hooks
from xnnconfigs.registry.order import BUILTIN
from xnnconfigs.testing import Case, check

aten = torch.ops.aten
ROOT = Path(__file__).parents[2]


def tan(name="tan", **options):
    return lowering(aten.tan.default, name=name, **options)(lambda b, x: b.sin(x) / b.cos(x))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a module as a distribution with an entry point."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("XNNCONFIGS_AUTOLOAD")

    def run(
        name, source="import xnnconfigs\n@xnnconfigs.hookimpl\ndef xnnconfigs_configs(): return []"
    ):
        (tmp_path / f"{name}.py").write_text(source)
        info = tmp_path / f"{name}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[xnnconfigs]\n{name} = {name}\n")

    return run


def names(found):
    return [p.name for p in found.plugins if p.name.startswith("demo")]


def test_installed_plugins_load_by_name_and_can_be_switched_off(install, monkeypatch):
    install("demo_b"), install("demo_a")
    assert names(Registry()) == ["demo_a", "demo_b"]
    assert names(Registry(disable=["demo_a"])) == ["demo_b"]
    assert names(Registry(autoload=False)) == []
    with pytest.raises(ValueError, match="Did you mean 'demo_a'"):
        Registry(disable=["demo_aa"])
    monkeypatch.setenv("XNNCONFIGS_DISABLE_PLUGINS", "demo_b, other")
    assert names(Registry()) == ["demo_a"]
    monkeypatch.setenv("XNNCONFIGS_AUTOLOAD", "0")
    assert names(Registry()) == []


def test_a_plugin_that_fails_to_import_is_named(install):
    install("demo_broken", "import no_such_module")
    with pytest.raises(PluginError, match=r"'demo_broken' failed to import.*no_such_module"):
        Registry()


class WrongSignature:
    @xnnconfigs.hookimpl
    def xnnconfigs_configs(self, extra):
        return []


class MisspelledHook:
    @xnnconfigs.hookimpl
    def xnnconfigs_config(self):
        return []


class NoVisitor(SigmoidConfig):
    target_name = "tan.default"


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (WrongSignature(), "extra"),
        (MisspelledHook(), "xnnconfigs_config"),
        (object(), "has no xnnconfigs_configs"),
        (plugin(SigmoidConfig), "is not a config"),
        (plugin(lowering("aten.sofplus.default")(lambda b, x: x)), "no op aten.sofplus"),
        (plugin(xnnconfigs.upstream_pair(NoVisitor, None)), "no NodeVisitor"),
    ],
)
def test_a_broken_plugin_is_named_and_leaves_no_trace(broken, words):
    found = Registry()
    before = found.configs
    with pytest.raises(PluginError, match=re.escape(words)) as caught:
        found.register(broken, "mine")
    assert "'mine'" in str(caught.value)
    assert found.configs == before
    found.register(plugin(tan()), "mine")


def test_a_clash_names_both_plugins_and_overriding_is_explicit():
    found = registry(tan())
    with pytest.raises(PluginError, match=r"'mine' and 'other' both claim aten.tan"):
        found.register(plugin(tan("better")), "other")
    found.register(plugin(tan("better", overrides="tan")), "other")
    fired = check(Case(torch.tan, randn(4) / 4), registry=found).report.fired
    assert (fired["better"], fired["tan"]) == (1, 0)


def test_an_override_that_refuses_hands_the_node_on():
    picky = lowering(aten.sin.default, name="picky", overrides="unary")(
        lambda b, x: xnnconfigs.Refusal("no")
    )
    assert check(Case(torch.sin, randn(4)), registry=registry(picky)).report.fired["unary"]


def test_a_later_builtin_cedes_its_name():
    found = registry(tan("finite_where"))
    assert check(Case(torch.tan, randn(4) / 4), registry=found).report.fired["finite_where"]
    case = Case(lambda x: torch.where(x > 0, x, x * 2), randn(4))
    fired = check(case, registry=found, enable=["builtin.finite_where"]).report.fired
    assert fired["blend"]


def test_a_later_lowering_takes_what_a_plugin_refuses():
    @lowering(aten.flip.default)
    def flip(b, x, dims):
        b.require(x.shape == (2,), "it is no pair")
        return b.concat([x[1:], x[:1]], 0)

    case = Case(lambda x, y: (x.flip(0).sin(), y.flip(0).sin()), (randn(2), randn(3)))
    fired = check(case, registry=registry(flip)).report.fired
    assert (fired["flip"], fired["builtin.flip"]) == (1, 1)


def test_a_later_rewrite_leaves_a_plugins_op_alone():
    @lowering(aten.roll.default)
    def roll(b, x, shifts, dims):
        return b.concat([x[-1:], x[:-1]], 0)

    case = Case(lambda x: x.roll(1, 0).sin(), randn(4))
    assert check(case, registry=registry(roll)).report.fired["roll"]
    assert check(case, registry=registry(roll), disable=["roll"]).report.fired["fixed_moves"]


def test_registries_share_nothing():
    assert "tan" in [config.name for config in registry(tan()).configs]
    assert "tan" not in [config.name for config in Registry().configs]


@pytest.mark.parametrize(
    "config",
    [
        lowering(aten.tan.default, name="bad")(lambda b, x: 1 / 0),
        lowering(aten.tan.default, name="bad")(lambda b, x: b.slice(x, 0, 1)),
        rewrite(aten.tan.default, name="bad")(
            lambda graph, node: graph.call(aten.sum.default, node.args[0])
        ),
        xnnconfigs.policy(name="bad")(lambda node, verdict: True),
    ],
)
def test_a_config_that_raises_or_errs_is_named_and_the_program_is_untouched(config):
    program = export(lambda x: (x * 2).tan(), randn(4))
    before = str(program)
    with pytest.raises(PluginError, match="Config 'bad' of plugin 'mine' failed"):
        xnnconfigs.lower(program, registry=registry(config))
    assert str(program) == before


def test_every_builtin_is_documented_has_cases_and_is_tested():
    tests = "".join(path.read_text() for path in (ROOT / "tests/configs").rglob("*.py"))
    for config in Registry().configs:
        if config.plugin == BUILTIN:
            assert config.doc and config.case_makers, config.name
            assert f'tests_for(*configs_in("{folder_of(config)}"))' in tests, config.name


def test_every_hook_is_documented():
    found = [name for name in dir(hooks) if name.startswith("xnnconfigs_")]
    assert found
    for name in found:
        assert getattr(hooks, name).__doc__
        assert name in (ROOT / "docs/plugins.md").read_text()


@pytest.mark.parametrize(
    ("folder", "internal"),
    [
        ("xnnconfigs/configs", "analysis builder compat configs core quantization testing"),
        ("plugins", "errors testing"),
    ],
)
def test_configs_use_no_private_name_and_plugins_only_the_public_api(folder, internal):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("xnnconfigs."):
                applies_plan = [name.name for name in node.names] == ["plan_at"]
                assert applies_plan or node.module.split(".")[1] in internal.split(), path
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in (
                "b",
                "graph",
                "fx",
            ):
                assert not node.attr.startswith("_"), path
                is_public = node.value.id != "fx" or node.attr in xnnconfigs.fx.__all__
                assert is_public or folder != "plugins", path

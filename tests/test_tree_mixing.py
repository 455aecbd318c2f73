"""The tree report's verdict, and the sources that it takes."""

import collections
import dataclasses
import types

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp import topology
from jaxcp.facade.trees.fitted import BartzFit
from jaxcp.topology import convergence, renewal
from tests.test_topology import hashed, tracked

FIELDS = [field.name for field in dataclasses.fields(jaxcp.TopologyHistory)]


def trees_of(sizes):
    """Heaps with these numbers of rules, whose cut points are new at every iteration."""
    cuts = np.random.default_rng(1).integers(1, 1000, (*sizes.shape, 8))
    split = np.where(np.arange(8) < sizes[..., None], cuts, 0)
    return np.zeros_like(split), split


def history_of(var, split, burnin_iters=0, num_trees_mu=None):
    num_trees_mu = split.shape[2] if num_trees_mu is None else num_trees_mu
    nodes = np.count_nonzero(split, -1)
    return jaxcp.TopologyHistory(hashed(var, split), None, None, nodes, burnin_iters, num_trees_mu)


def report_on(trees, **options):
    """A history's report, which a tracker's must equal."""
    report = jaxcp.topology_report(history_of(*trees, **options))
    assert jaxcp.topology_report(tracked(topology.tracker(**options), *trees)).to_dict() == report.to_dict()
    return report


def fresh_sizes(shape=(2, 200, 10)):
    return np.random.default_rng(0).integers(1, 4, shape)


def test_r_hat_and_effective_size_match_numpyro():
    diagnostics = pytest.importorskip("numpyro.diagnostics")
    draws = np.random.default_rng(0).normal(size=(3, 2001, 3))
    for t in range(1, 2001):
        draws[:, t] += np.array([0.5, 0.9, 0.999]) * draws[:, t - 1]
    for chains in (draws, draws[:1]):
        assert convergence.split_r_hat(chains) == pytest.approx(diagnostics.split_gelman_rubin(chains))
        expected = diagnostics.effective_sample_size(chains)
        assert convergence.effective_size(chains) == pytest.approx(expected, rel=0.05)
    assert convergence.effective_size(draws)[0] == pytest.approx(3 * 2001 / 3, rel=0.15)  # (1 - φ) / (1 + φ)
    assert convergence.split_r_hat(np.ones((2, 50, 1))) == np.inf
    assert convergence.effective_size(np.ones((2, 50, 1))) < 2


def test_sizes_held_for_twenty_iterations_are_worth_a_twentieth():
    sizes = np.repeat(fresh_sizes((4, 50, 200)), 20, 1)
    assert renewal.draws_by_size(sizes.sum(1), (sizes**2).sum(1), 1000) == pytest.approx(50, rel=0.15)


def test_busy_trees_that_keep_their_rules_mix_poorly_though_none_is_stuck():
    good = report_on(trees_of(fresh_sizes()))
    assert good.verdict == "good"
    assert str(good).startswith(f"Good mixing. {good.reason}\n{good.advice}")

    kept_rules = 2 * (np.arange(10) < 3)
    poor = report_on(trees_of(fresh_sizes() + kept_rules))
    assert (poor.verdict, poor.stuck) == ("poor", [])
    assert "more trees than 10" in poor.advice
    assert poor.to_dict()["reason"] == poor.reason
    assert report_on(trees_of(fresh_sizes() + np.array([0, 2])[:, None, None])).verdict == "poor"


def test_the_burn_in_does_not_count():
    sizes = fresh_sizes()
    sizes[:, :100, :3] += 4
    assert report_on(trees_of(sizes)).verdict == "poor"
    assert report_on(trees_of(sizes), burnin_iters=100).verdict == "good"


def test_each_forest_is_judged_by_itself_and_stuck_trees_name_theirs(tmp_path):
    var, split = trees_of(fresh_sizes() + 3 * (np.arange(10) < 6))
    assert report_on((var, split), num_trees_mu=6).verdict == "good"  # the forests' priors may differ

    split[1, :, 7] = split[1, 0, 7]
    report = report_on((var, split), num_trees_mu=6)
    assert (report.verdict, report.stuck) == ("poor", [(1, 7)])
    assert "tau trees" in report.reason
    assert "mu" not in report.reason

    split[0, :, 2] = split[0, 0, 2]
    report = report_on((var, split), num_trees_mu=6)
    assert [row["forest"] for row in report.trees if row["stuck"]] == ["mu", "tau"]
    assert "Stuck in mu: 1 (tree 2 of chain 0).\nStuck in tau: 1 (tree 7 of chain 1)." in str(report)
    figure = report.plot(tmp_path / "trees.png")
    assert figure.get_suptitle().startswith("Poor mixing")
    assert [text.get_text() for text in figure.legends[0].texts] == ["stuck in mu: 1", "stuck in tau: 1"]


@pytest.mark.parametrize(
    ("sizes", "verdict", "cause"),
    [
        (fresh_sizes((2, 5, 10)), "inconclusive", "5 iteration"),
        (fresh_sizes((1, 200, 1)), "inconclusive", "too few to compare"),
        (np.ones((2, 200, 10), int), "inconclusive", "no change in their sizes"),
        (np.zeros((2, 200, 10), int), "poor", "long stays"),
        (np.zeros((1, 200, 1), int), "poor", "long stays"),
        (fresh_sizes((1, 80, 40)), "poor", "80 draws"),
        (fresh_sizes((2, 200, 0)), "inconclusive", "no trees"),
    ],
)
def test_thin_evidence(sizes, verdict, cause):
    report = jaxcp.topology_report(history_of(*trees_of(sizes)))
    assert report.verdict == verdict
    assert cause in report.reason


def test_a_tracker_beyond_its_capacity_gives_the_same_verdict():
    trees = trees_of(fresh_sizes())
    report = jaxcp.topology_report(tracked(topology.tracker(capacity=8), *trees))
    assert not report.is_exact
    assert report.reason == jaxcp.topology_report(history_of(*trees)).reason


def test_a_state_without_squared_sizes_still_steps_and_reports():
    var, split = trees_of(fresh_sizes())
    state = tracked(topology.tracker(), var, split)
    state = dataclasses.replace(state, tally=type(state.tally)(*state.tally[:-1]))
    report = jaxcp.topology_report(topology.tracker().step(state, var[:, 0], split[:, 0])[0])
    assert (report.verdict, report.num_iterations) == ("inconclusive", 201)


def test_the_tracker_runs_under_strict_promotion():
    sizes = fresh_sizes()
    arrays = *(tree.astype("uint16") for tree in trees_of(sizes)), (sizes % 2).astype("uint8"), sizes > 1
    expected = jaxcp.topology_report(tracked(topology.tracker(), *arrays)).to_dict()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jaxcp.topology_report(tracked(topology.tracker(), *arrays)).to_dict() == expected


@pytest.mark.parametrize("function", [jaxcp.compute_topology_metrics, jaxcp.topology_report])
def test_a_history_is_accepted_by_its_fields(function):
    sizes = fresh_sizes()
    values = hashed(*trees_of(sizes)), (sizes % 2).astype("uint8"), sizes > 1, sizes.astype("int32"), 20, 6
    fields = dict(zip(FIELDS, values))
    expected = repr(function(jaxcp.TopologyHistory(**fields)))
    for kind in (
        dataclasses.make_dataclass("TopologyHistory", FIELDS, frozen=True),
        collections.namedtuple("TopologyHistory", FIELDS),
        types.SimpleNamespace,
    ):
        assert repr(function(kind(**fields))) == expected
    with pytest.raises(ValueError, match="burnin_iters must leave"):
        function(types.SimpleNamespace(**fields | {"burnin_iters": 200}))
    del fields["accepted"]
    with pytest.raises(ValueError, match="lacks accepted;"):
        function(types.SimpleNamespace(**fields))
    with pytest.raises(ValueError, match="tracker's state, got list"):
        function([])


@pytest.fixture
def bartz():
    return pytest.importorskip("bartz")


@pytest.mark.slow
def test_ten_trees_on_friedmans_function_mix_poorly_until_the_noise_hides_it(bartz):
    from benchmarks.mixing import FUNCTIONS, sources_of

    rng = np.random.default_rng(0)
    x = rng.random((5, 200), "float32")
    for noise, verdict in ((0.1, "poor"), (50, "good")):
        y = FUNCTIONS["friedman"](x) + noise * rng.standard_normal(200, "float32")
        model = bartz.Bart(
            x, y, num_trees=10, n_save=2000, num_chains=2, printevery=None, num_chain_devices=None
        )
        for source in sources_of(model).values():
            assert jaxcp.topology_report(source).verdict == verdict


@pytest.mark.slow
def test_a_bcf_model_fitted_and_loaded(bartz, tmp_path):
    rng = np.random.default_rng(0)
    x, treated = rng.random((100, 2), "float32"), (np.arange(100) % 2).astype("float32")
    y = x[:, 0] + treated * x[:, 1] + rng.standard_normal(100, "float32")
    model = bartz.bcf.bcf(x, y, treated, num_trees_mu=6, num_trees_tau=3, ndpost=30, nskip=0, num_chains=2)
    report = jaxcp.topology_report(model)
    assert [row["forest"] for row in report.trees] == 2 * (6 * ["mu"] + 3 * ["tau"])
    for name, trace in model._main_trace.items():
        grown = np.asarray(trace.grow_acc_count)[:, 1:].sum()
        assert report.metrics[f"topology.{name}.grow_accepted_count"] == grown
        assert f"The {name} predictions" in report.reason
    assert report.verdict == "poor"

    # What is judged is what bartz predicts, up to its change of units, under any coding of the treatment.
    object.__setattr__(model, "_b_trace", rng.standard_normal((60, 2), "float32"))
    fit = BartzFit.of(model)
    bins = fit._points()
    at_bins = np.take_along_axis(np.pad(model._binner._splits, ((0, 0), (1, 0))), bins.astype(int), 1) + 1e-6
    for name, (draws,) in fit.predictions().items():
        assert np.corrcoef(draws.ravel(), np.ravel(model.predict(at_bins.T)[name]))[0, 1] > 0.99999

    model.save_npz(tmp_path / "model.npz")
    loaded = jaxcp.topology_report(bartz.bcf.bcf.load_npz(tmp_path / "model.npz"))
    assert (loaded.verdict, loaded.trees) == ("poor", report.trees)

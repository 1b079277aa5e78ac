"""Scalings against transformers, and `Frequencies` as a value."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tvm_rope.frequencies import Frequencies

TRAINED = {"original_max_position_embeddings": 4096}
YARN = {"rope_type": "yarn", "factor": 32.0, **TRAINED}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 131072}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": np.linspace(1, 2, 32).tolist(),
    "long_factor": np.linspace(1, 60, 32).tolist(),
    "max_position_embeddings": 131072,
    **TRAINED,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, **TRAINED}
SCALINGS = [
    {"rope_type": "linear", "factor": 4.0},
    DYNAMIC,
    YARN,
    {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707},
    {**YARN, "mscale": 0.707, "mscale_all_dim": 0},
    {**YARN, "truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
    {**YARN, "attention_factor": 1.25},
    {**YARN, "factor": None, "max_position_embeddings": 131072},
    LONGROPE,
    {**LONGROPE, "factor": 4.0},
    {**LONGROPE, "attention_factor": 1.5},
    {**LLAMA3, "high_freq_factor": 4.0},
    {**LLAMA3, "high_freq_factor": 1.0},
    {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
]


@pytest.mark.parametrize("length", [1, 4096, 4097, 131072, 500000])
@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_scaling_matches_transformers(scaling, length):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        head_dim=64, max_position_embeddings=131072, rope_parameters={**scaling, "rope_theta": 5e5}
    )
    compute = transformers.ROPE_INIT_FUNCTIONS[scaling["rope_type"]]
    expected, factor = compute(config, seq_len=length)
    for frequencies in (Frequencies(64, 5e5, scaling), Frequencies.from_config(config)):
        fixed = frequencies.at_length(length)
        np.testing.assert_allclose(fixed.inverse_frequencies, expected.numpy(), rtol=2e-6)
        assert fixed.attention_factor == pytest.approx(factor, rel=1e-12)


def test_unscaled_frequencies_are_float64():
    expected = [1.0, 0.1, 0.01, 0.001]
    np.testing.assert_allclose(Frequencies(8).inverse_frequencies, expected, rtol=1e-15)


def test_alpha_raises_the_base_at_every_length():
    frequencies = Frequencies(64, scaling={**DYNAMIC, "alpha": 1000.0})
    expected = Frequencies(64, 10000 * 1000 ** (64 / 62))
    np.testing.assert_array_equal(frequencies.inverse_frequencies, expected.inverse_frequencies)


def test_longrope_may_have_a_magnitude_for_each_range():
    frequencies = Frequencies(64, scaling={**LONGROPE, "short_mscale": 1.1, "long_mscale": 1.3})
    assert [frequencies.at_length(n).attention_factor for n in (4096, 4097)] == [1.1, 1.3]


@pytest.mark.parametrize("scaling", [DYNAMIC, LONGROPE])
def test_length_dependent_scalings_are_stateless(scaling):
    frequencies = Frequencies(64, scaling=scaling)
    with pytest.raises(ValueError, match="at_length"):
        _ = frequencies.inverse_frequencies
    short, long, short_again = (frequencies.at_length(n) for n in (10, 200000, 4096))
    assert short.key == short_again.key != long.key
    assert long.at_length(10) is long


@pytest.mark.parametrize("scaling", [None, {"mrope_section": [8, 12, 12]}, *SCALINGS])
def test_frequencies_are_values(scaling):
    original = Frequencies(64, scaling=scaling)
    for value in (original, original.at_length(200000)):
        twins = Frequencies.from_key(value.key), copy.deepcopy(value)
        for twin in (*twins, pickle.loads(pickle.dumps(value))):
            assert (twin, hash(twin), vars(twin)) == (value, hash(value), vars(value))
    with pytest.raises(AttributeError, match="immutable"):
        original.base = 2.0


def test_axes():
    sections = {"mrope_section": [4, 2, 2]}
    assert Frequencies(16).axes is None
    assert Frequencies(16, scaling=sections).axes == (0, 0, 0, 0, 1, 1, 2, 2)
    interleaved = Frequencies(16, scaling={**sections, "mrope_interleaved": True})
    assert interleaved.axes == (0, 1, 2, 0, 1, 2, 0, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((7,), ValueError, "rotary_dim must be even"),
        ((0,), ValueError, "rotary_dim must be at least 2"),
        ((1 << 40,), ValueError, "at most"),
        ((64.0,), TypeError, "rotary_dim must be an integer"),
        ((64, float("nan")), ValueError, "base must be positive"),
        ((64, "1e4"), TypeError, "base must be a number"),
        ((64, 1e4, "yarn"), TypeError, "scaling must be a dict"),
        ((64, 1e4, {"rope_theta": 5e5}), ValueError, "give only one"),
        ((64, 1e4, {"rope_type": "ntk"}), ValueError, "one of default, linear.*'ntk'"),
        ((64, 1e4, {"factor": 2}), ValueError, "must name its 'rope_type'"),
        ((64, 1e4, {"type": "linear"}), ValueError, r"needs \['factor'\]"),
        ((64, 1e4, {"type": "linear", "factor": 0}), ValueError, "factor.*positive"),
        ((32, 1e4, LONGROPE), ValueError, r"one entry per pair \(16\), got 32"),
        ((2, 1e4, DYNAMIC), ValueError, "at least 4"),
        ((64, 1e4, {**YARN, "beta_fast": 0.5}), ValueError, "beta_fast"),
        ((64, 1e4, {"mrope_section": [16, 24, 24]}), ValueError, "add up to the 32 pairs"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Frequencies(*arguments)


def test_a_misspelt_parameter_warns():
    with pytest.warns(UserWarning, match="beta_fats"):
        Frequencies(64, scaling={**YARN, "beta_fats": 16})


def test_reading_a_config_imports_neither_transformers_nor_the_compiler():
    script = (
        "import sys; from tvm_rope.frequencies import Frequencies;"
        "Frequencies.from_config({'head_dim': 64}).inverse_frequencies;"
        "print(sorted({'transformers', 'tvm'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"

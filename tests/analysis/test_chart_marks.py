import numpy as np

from speedtrap.analysis import chart_marks


def test_a_band_holds_most_of_each_level():
    values = np.random.default_rng(1).normal(1, 0.01, (1, 400)) * np.repeat([10, 20], 200)
    [margin] = chart_marks.margins(values, np.array([0.01]))
    bands = chart_marks.bands(values[0], [200], margin)
    inside = [low < value < high for first, last, low, high in bands for value in values[0, first : last + 1]]
    assert len(inside) == 400 and 0.92 < np.mean(inside) < 0.98
    assert np.isnan(chart_marks.margins(values[:, :3], np.array([0.01]))).all()

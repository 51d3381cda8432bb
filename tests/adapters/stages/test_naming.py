from hypothesis import given
from hypothesis import strategies as st

from otel_ml.adapters.stages.naming import names_of


def named(**stages):
    listed = tuple((tuple(path.split("__")), kind) for path, kind in stages.items())
    return [names_of(listed)[path] for path, _ in listed]


def test_a_class_that_occurs_once_is_the_name():
    assert named(scale="Scaler", prep__pca="PCA") == ["Scaler", "PCA"]


def test_namesakes_get_the_innermost_step_that_tells_them_apart():
    assert named(first="PCA", second="PCA") == ["PCA[first]", "PCA[second]"]
    assert named(prep__num__fill="Imputer", prep__cat__fill="Imputer") == ["Imputer[num]", "Imputer[cat]"]
    assert named(a__x="PCA", a__y="PCA", b__x="PCA") == ["PCA[a.x]", "PCA[a.y]", "PCA[b.x]"]


def test_the_least_nested_keeps_the_plain_name():
    assert named(prep__scale="Scaler", scale="Scaler") == ["Scaler[scale]", "Scaler"]


@given(st.dictionaries(st.lists(st.sampled_from("ab01"), max_size=3).map(tuple), st.sampled_from("XY")))
def test_no_two_stages_share_a_name(stages):
    names = names_of(tuple(stages.items()))
    assert len(set(names.values())) == len(stages)
    assert all(names[path].startswith(kind) for path, kind in stages.items())

"""Steps that are marked by hand, in TensorFlow's and JAX's profilers."""

import pytest

from tests.profiles import step_markers
from tests.recorded import Recorded, python

SCRIPTS = {
    "tensorflow": """
        import tensorflow as tf
        work, profile = lambda: tf.ones(4) * 2, tf.profiler.experimental.Profile
    """,
    "jax": """
        import jax
        work, profile = lambda: jax.numpy.ones(4) * 2, jax.profiler.trace
    """,
}
LOOPS = """
        import otel_ml
        otel_ml.init("run", profile_steps="2-3")
        for _ in otel_ml.steps(range(6)):
            work()
        with profile("own"):
            for _ in otel_ml.steps(range(2)):
                with otel_ml.phase("forward"):
                    work()
            with otel_ml.step("eval"):
                work()
"""


@pytest.mark.parametrize("framework", SCRIPTS)
def test_each_has_one_marker_in_the_programs_profile_and_in_the_one_asked_for(tmp_path, framework):
    python(SCRIPTS[framework] + LOOPS, tmp_path)
    assert step_markers(*tmp_path.glob("own/**/*.xplane.pb")) == [("train", 6), ("train", 7), ("eval", 0)]
    spans = Recorded(tmp_path / "run").spans
    files = {span["ml.step"]: span["ml.profile.file"] for span in spans if "ml.profile.file" in span}
    assert list(files) == [2, 3] and files[2] == files[3]
    assert files[2] == str(tmp_path / "run/profiles/plugins/profile/steps-2-3/worker_0.xplane.pb")
    assert step_markers(files[2]) == [("train", 2), ("train", 3)]


@pytest.mark.parametrize("framework", SCRIPTS)
def test_the_one_asked_for_ends_when_the_program_starts_its_own(tmp_path, framework):
    python(SCRIPTS[framework] + LOOPS.replace("2-3", "4-9"), tmp_path)
    assert step_markers(*tmp_path.glob("own/**/*.xplane.pb")) == [("train", 6), ("train", 7), ("eval", 0)]
    assert step_markers(*tmp_path.glob("run/**/*.xplane.pb")) == [("train", 4), ("train", 5)]
    assert [span["ml.step"] for span in Recorded(tmp_path / "run").spans if "ml.profile.file" in span] == [
        4,
        5,
    ]


def test_jax_is_profiled_where_tensorflow_only_loads_the_data(tmp_path):
    script = """
        import jax, otel_ml, tensorflow as tf
        started, start = [], jax.profiler.start_trace
        jax.profiler.start_trace = lambda folder: started.append(start(folder))
        otel_ml.init("run", profile_steps="1-2")
        for batch in otel_ml.steps(tf.data.Dataset.range(4).as_numpy_iterator()):
            jax.numpy.sin(batch)
        assert started
    """
    python(script, tmp_path)
    assert step_markers(*tmp_path.glob("run/**/*.xplane.pb")) == [("train", 1), ("train", 2)]

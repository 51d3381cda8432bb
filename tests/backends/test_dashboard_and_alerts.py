import json
import math
import re
import time
from pathlib import Path

import pytest
import yaml

from tests.backends.servers import CONFIGS, eventually
from tests.recorded import python

PLANTED = Path(__file__).with_name("planted.py").read_text()
DASHBOARD = json.loads((CONFIGS / "grafana" / "dashboard.json").read_text())
RULES = yaml.safe_load((CONFIGS / "alerts.yml").read_text())["groups"][0]["rules"]
ALERTS = {
    "healthy": set(),
    "nan": {("MLNonFiniteLoss", "0")},
    "stall": {("MLStall", "0")},
    "killed": {("MLRunSilent", "0")},
    "slow rank": {("MLSlowRank", "1")},
    "slow rank alone": {("MLSlowRank", "1")},
    "slow rank awaited": {("MLSlowRank", "1")},
    "input-bound": {("MLInputBound", None)},
    "dropped": {("MLTelemetryDropped", "0")},
}


@pytest.fixture(scope="module")
def end(backends, tmp_path_factory):
    """When the planted runs ended. Each has its fault for its id."""
    end = time.time()
    for fault in ALERTS:
        ranks = 2 if fault == "healthy" or "rank" in fault else 1
        for rank in range(ranks):
            variables = {"END": end, "RANK": rank, "WORLD_SIZE": ranks, "OTEL_ML_RUN_ID": fault}
            variables["OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"] = f"{backends.prometheus.endpoint}/v1/metrics"
            result = python(PLANTED, tmp_path_factory.mktemp("planted"), fault, **variables)
            assert "cannot send" not in result.stderr
    return end


def expand(query, run="healthy"):
    """As Grafana would."""
    values = {"run": run, "rank": ".*", "mode": "train", "__rate_interval": "4m", "__interval": "1m"}
    return re.sub(r"\$(\w+)", lambda match: {**values, "__range": "1h"}[match[1]], query)


def answers(prometheus, target, run, end):
    query = expand(target["expr"], run)
    if target.get("instant"):
        return [float(each["value"][1]) for each in prometheus.query(query, end)]
    found = prometheus.api("query_range", query=query, start=end - 3600, end=end, step=60)["result"]
    return [float(value) for series in found for _, value in series["values"]]


PANELS = {
    panel["title"] + f" ({panel['type']})": panel for panel in DASHBOARD["panels"] if "targets" in panel
}


def test_every_panel_has_data(backends, end):
    empty = [
        title
        for title, panel in PANELS.items()
        for target in panel["targets"]
        if not any(map(math.isfinite, answers(backends.prometheus, target, "healthy", end + 5)))
    ]
    assert len(PANELS) > 20 and not empty


def test_a_run_shorter_than_one_export_interval_fills_all_but_the_gpu_panels(backends, train, run_id):
    script = """
        import gc, numpy as np, otel_ml
        for number in otel_ml.steps(range(50)):
            for name in ("loss", "batch_size", "tokens", "learning_rate"):
                otel_ml.save_scalar(name, 2)
            for collection in ("weights", "gradients"):
                otel_ml.save_tensor(f"{collection}/w", np.linspace(-1, 1, 100), collection)
            gc.collect(0)
    """
    train(script, backends.prometheus.endpoint, OTEL_TRACES_EXPORTER="none")
    empty = {
        panel["title"]
        for panel in PANELS.values()
        for target in panel["targets"]
        if not any(map(math.isfinite, answers(backends.prometheus, target, run_id, time.time() + 1)))
    }
    assert empty <= {"GPU utilisation", "GPU memory", "GPU power", "Allocator memory"}


def test_the_panels_show_the_planted_figures(backends, end):
    def shown(title, run, target=0):
        return answers(backends.prometheus, PANELS[title]["targets"][target], run, end - 60)[-1]

    assert shown("Mean step time (stat)", "input-bound") == pytest.approx(4.7, rel=0.01)
    assert shown("Throughput, per second (timeseries)", "input-bound") == pytest.approx(8 / 4.7, rel=0.05)
    assert 3 <= shown("Step time (timeseries)", "input-bound") <= 5
    assert shown("NaN and Inf (stat)", "healthy") == 0 < shown("NaN and Inf (stat)", "nan")
    assert shown("Since the last step (stat)", "stall") > 240


def test_the_dashboards_variables_find_their_values(backends, end):
    found = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", expand(variable["query"])).groups()
        found[variable["name"]] = backends.prometheus.api(f"label/{label}/values", **{"match[]": selector})
    assert set(found["run"]) >= set(ALERTS) and (found["rank"], found["mode"]) == (["0", "1"], ["train"])


def test_each_fault_raises_its_own_alert_and_no_other(backends, end):
    def firing(at):
        found = {fault: set() for fault in ALERTS}
        for rule in RULES:
            for labels in (each["metric"] for each in backends.prometheus.query(rule["expr"], at)):
                found.get(labels["ml_run_id"], set()).add((rule["alert"], labels.get("ml_rank")))
                assert set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])) <= set(labels)
                assert rule["alert"] != "MLStall" or labels["ml_phase"] == "data"
        return found

    assert firing(end - 10) == ALERTS
    assert {alert for alerts in ALERTS.values() for alert, _ in alerts} == {rule["alert"] for rule in RULES}
    for minutes in range(-29, 30):
        assert not firing(end + 60 * minutes)["healthy"]


def test_prometheus_itself_fires_them(backends, end):
    def summaries():
        alerts = backends.prometheus.api("alerts")["alerts"]
        return [each["annotations"]["summary"] for each in alerts if each["state"] == "firing"]

    eventually(lambda: "Run nan has a NaN or infinite train loss on rank 0." in summaries(), 60)
    assert not any("error" in each for each in summaries())
    (group,) = backends.prometheus.api("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}


def test_the_compose_file_mounts_what_exists_and_publishes_on_loopback():
    services = yaml.safe_load((CONFIGS / "compose.yaml").read_text())["services"]
    assert set(services) == {"collector", "jaeger", "prometheus", "grafana"}
    for service in services.values():
        assert all((CONFIGS / volume.split(":")[0]).is_file() for volume in service["volumes"])
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])

"""The dashboard, the alert rules and the scrape config of deploy/, with a real Prometheus."""

import hashlib
import json
import re
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from collections import defaultdict

import openai
import pytest
import yaml
from conftest import ROOT, Server
from test_gateway import free_port, retry

CONFIGS = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/actorlm.json").read_text())
GROUPS = yaml.safe_load((CONFIGS / "alerts.yml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
# The selector and the label of each variable that lists a label's values.
VARIABLES = [
    re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
    for variable in DASHBOARD["templating"]["list"]
    if variable["type"] == "query"
]
ADMIN_KEY = "admin-key"
TENANTS = ["acme", "globex"]
# Prometheus adds these to every series.
TARGET_LABELS = {"job", "instance"}


def ask(server, tenant):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=f"{tenant}-key")
    client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Hello"}],
        max_tokens=4,
        extra_body={"ignore_eos": True},
    )


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    tenants = tmp_path_factory.mktemp("replica") / "tenants.toml"
    with tenants.open("w") as file:
        for name in TENANTS:
            digest = hashlib.sha256(f"{name}-key".encode()).hexdigest()
            file.write(f'[tenants.{name}]\nkey_sha256 = ["{digest}"]\n')
    flags = ["--tenants", tenants, "--admin-key", ADMIN_KEY]
    with Server(*flags, model=ROOT / "tests/fixtures/tiny-bf16") as server:
        for name in TENANTS:
            ask(server, name)
        yield server


@pytest.fixture(scope="module")
def prometheus(replica, tmp_path_factory):
    """Calls the API of a Prometheus with the example config, but for the address and the pace."""
    folder = tmp_path_factory.mktemp("prometheus")
    shutil.copy(CONFIGS / "alerts.yml", folder)
    (folder / "actorlm-admin-key").write_text(f"{ADMIN_KEY}\n")
    config = yaml.safe_load((CONFIGS / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [replica.url.removeprefix("http://")]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"

    def call(path, **parameters):
        url = f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            return json.load(urllib.request.urlopen(url))["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None

    command = [
        "prometheus",
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(command) as process:
        try:
            retry(lambda: call("query", query='up{job="actorlm"} == 1')["result"])
            yield call
        finally:
            process.kill()


def exposed(server):
    """The labels of each series in /metrics."""
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    page = urllib.request.urlopen(urllib.request.Request(f"{server.url}/metrics", headers=headers))
    series = defaultdict(set)
    for name, labels in re.findall(r"^([\w:]+)(\{.*\})? ", page.read().decode(), re.MULTILINE):
        series[name].update(re.findall(r'(\w+)="', labels))
    return dict(series)


def missing(series, query, shown=()):
    """The series and labels that `query` names, or that are `shown` of it, and `series` lacks."""
    series = series | {"up": set()}
    query = re.sub(r'"[^"]*"|\[[^\]]*\]', "", query)
    grouping = r"\b(?:by|without|on|ignoring) \(([^)]*)\)"
    of_all = set(shown) | set(re.findall(r"\w+", " ".join(re.findall(grouping, query))))
    words = re.findall(r"\b([a-z_][\w:]*)\b(?! ?\()(?:\{([^}]*)\})?", re.sub(grouping, "", query))
    selectors = [word for word in words if word[0] not in {"sum", "and", "or", "unless", "bool"}]
    assert selectors, query
    lacking = set()
    for name, matchers in selectors:
        if name in series:
            labels = (of_all | set(re.findall(r"\w+", matchers))) - TARGET_LABELS
            lacking |= {f"{name}{{{label}}}" for label in labels - series[name]}
        else:
            lacking.add(name)
    return lacking


def as_grafana_sends(query):
    for variable in DASHBOARD["templating"]["list"]:
        if "allValue" in variable:
            query = query.replace(f"${variable['name']}", variable["allValue"])
    query = query.replace("$__rate_interval", "5m")
    assert "$" not in query
    return query


def test_a_wrong_name_would_be_noticed():
    query = 'sum by (job, b) (rate(known{a="1", c=~"x"}[5m])) / unknown > 0.5'
    lacking = {"known{b}", "known{c}", "known{d}", "unknown"}
    assert missing({"known": {"a"}}, query, ["d"]) == lacking


def test_every_series_and_label_that_is_named_exists(replica):
    series, lacking = exposed(replica), set()
    for target in TARGETS:
        shown = re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
        lacking |= missing(series, target["expr"], shown)
    for selector, label in VARIABLES:
        lacking |= missing(series, selector, [label])
    for rule in RULES:
        shown = re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
        lacking |= missing(series, rule["expr"], shown)
    assert not lacking


def test_promtool_accepts_the_rules_and_each_passes_its_test():
    subprocess.run(["promtool", "check", "rules", "alerts.yml"], cwd=CONFIGS, check=True)
    subprocess.run(["promtool", "test", "rules", "alerts.test.yml"], cwd=CONFIGS, check=True)
    tests = yaml.safe_load((CONFIGS / "alerts.test.yml").read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if check["exp_alerts"]}
    assert fired == {rule["alert"] for rule in RULES}


def test_every_query_of_the_dashboard_gives_data(replica, prometheus):
    def evaluate(query):
        return prometheus("query", query=as_grafana_sends(query))["result"]

    # A rate needs requests between two scrapes.
    for name in TENANTS:
        ask(replica, name)
    rates = 'sum by (tenant) (rate(actorlm_requests_total{tenant!=""}[5m])) > 0'
    retry(lambda: len(evaluate(rates)) == len(TENANTS))

    assert not [target["expr"] for target in TARGETS if not evaluate(target["expr"])]
    for selector, label in VARIABLES:
        assert prometheus(f"label/{label}/values", **{"match[]": as_grafana_sends(selector)})


def test_no_alert_of_health_fires_for_a_sound_server(prometheus):
    def evaluated():
        rules = [rule for group in prometheus("rules")["groups"] for rule in group["rules"]]
        return all(rule["health"] != "unknown" for rule in rules) and rules

    assert [rule["health"] for rule in retry(evaluated)] == ["ok"] * len(RULES)
    [health] = [group for group in GROUPS if group["name"] == "actorlm-health"]
    for rule in health["rules"]:
        # A slow machine may miss a scrape.
        retry(lambda rule=rule: not prometheus("query", query=rule["expr"])["result"])

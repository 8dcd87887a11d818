"""One Prometheus scrapes `ropeway serve`, with no namespace label, and a router and worker in the namespace `fleet`."""

import json
import math
import re
import subprocess
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
from monitored import KV_TOKENS, QUEUE, SLOTS, TENANTS, Clients, get, prometheus
from programs import program
from servers import eventually, free_port, launched

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/helm/ropeway/files/alerts.yaml"
ALERT_TESTS = Path(__file__).with_name("alert_tests.yaml")
DASHBOARD = json.loads(ALERTS.with_name("dashboard.json").read_text())
GAUGES = ["ropeway_requests_running", "ropeway_requests_waiting", "ropeway_kv_cache_usage_ratio"]

in_both = pytest.mark.parametrize("namespace", ["", "fleet"], ids=["serve", "fleet"])


@pytest.fixture(scope="module")
def rig(tiny, tmp_path_factory):
    """Prometheus, and the clients of each namespace, after a load of every kind."""
    folder = tmp_path_factory.mktemp("monitoring")
    (folder / "tenants.toml").write_text(TENANTS)
    routing = ["--port=0", f"--tenants={folder}/tenants.toml", f"--max-queued-requests={QUEUE}", "--drain-timeout=0"]
    working = ["--device=cpu", "--threads=1", f"--max-num-seqs={SLOTS}", f"--kv-cache-tokens={KV_TOKENS}"]
    link = f"127.0.0.1:{free_port()}"
    commands = [
        ["serve", tiny, *routing, *working],
        ["router", tiny, *routing, f"--worker-address={link}"],
        ["worker", tiny, *working, f"--listen={link}"],
    ]
    program("prometheus")  # Before anything slow has started.
    with ExitStack() as stack:
        servers = [stack.enter_context(launched(*command, "--http-port=0")) for command in commands]
        targets = [eventually(lambda s=each: re.search(r"HTTP on ([\d.]+:\d+)", s.log), 120)[1] for each in servers]
        groups = [{"targets": targets[:1]}, {"targets": targets[1:], "labels": {"namespace": "fleet", "model": "a"}}]
        scraper = stack.enter_context(prometheus(folder, ALERTS, groups))
        clients = {"": Clients(servers[0], targets[:1]), "fleet": Clients(servers[1], targets[1:])}
        for each in clients.values():
            each.server.connect()
            stack.enter_context(each.server.channel)
        for _ in range(2):  # A tenant's series begins at its first use, so only a second gives it a rate.
            for each in clients.values():
                load(each)
            scraper.catch_up()
        yield scraper, clients


def load(clients):
    clients.share_a_prefix()
    clients.outgrow_the_cache()
    clients.be_refused("batch", "invalid", temperature=-1)
    with clients.fill_slots_and_queue():
        clients.be_refused("leaver", "queue_full")
    with clients.cancelled_on_leaving("limited", count=1):
        eventually(lambda: clients.now("ropeway_requests_running") == 1)
        clients.be_refused("limited", "quota")


def promtool(*arguments, **options):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@in_both
def test_every_dashboard_query_returns_data(rig, namespace):
    scraper, _ = rig
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]

    def has_data(query):
        query = query.replace("$namespace", namespace).replace("$model", ".*")
        values = scraper.values(query.replace("$__rate_interval", "5m"))
        return values and all(map(math.isfinite, values))

    assert len(queries) > 40
    assert [query for query in queries if not has_data(query)] == []


def test_the_dashboard_offers_each_namespace_and_all_includes_series_with_none(rig):
    scraper, _ = rig
    [variable] = [each for each in DASHBOARD["templating"]["list"] if each["name"] == "namespace"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()

    assert scraper.api(f"label/{label}/values", **{"match[]": metric}) == ["fleet"]
    assert len(scraper.values(f'ropeway_workers_ready{{namespace=~"{variable["allValue"]}"}}')) == 2


def test_the_dashboard_offers_each_model_and_shows_only_the_one_that_is_chosen(rig):
    scraper, _ = rig
    [variable] = [each for each in DASHBOARD["templating"]["list"] if each["name"] == "model"]
    series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]

    def without_data(model):
        filled = {"$namespace": "fleet", "$model": model, "$__rate_interval": "5m"}
        return [each for each in queries if not scraper.values(re.sub(r"\$\w+", lambda name: filled[name[0]], each))]

    assert scraper.api(f"label/{label}/values", **{"match[]": series.replace("$namespace", "fleet")}) == ["a"]
    assert without_data("a") == []
    assert without_data("another") == [each for each in queries if "event_loop_lag" not in each]


@in_both
def test_the_counters_agree_with_what_the_clients_saw(rig, namespace):
    scraper, saw = rig[0], rig[1][namespace]
    scraper.catch_up()

    def total(name):
        [value] = scraper.values(f'sum(ropeway_{name}{{namespace="{namespace}"}})')
        return value

    def by(label, name, matchers=""):
        return +Counter(
            scraper.values(f'sum by ({label}) (ropeway_{name}{{namespace="{namespace}",{matchers}}})', label)
        )

    assert set(saw.finished) == {"eos", "stop", "length", "cancelled"}
    assert by("reason", "requests_finished_total") == saw.finished
    assert by("reason", "requests_refused_total") == saw.refused
    assert by("tenant", "tenant_requests_total") == saw.requests
    assert by("tenant", "tenant_refusals_total") == saw.refusals
    for kind, name in {"prompt": "prompt", "cached": "cached_prompt", "output": "output"}.items():
        counted = by("tenant", "tenant_tokens_total", f'kind="{kind}"')
        assert total(f"{name}_tokens_total") == counted.total()
        # A caller that cancels gets no usage, and may not read all that was written to it.
        assert Counter({tenant: counted[tenant] for tenant in saw.tokens[kind]}) == saw.tokens[kind]
        assert saw.tokens[kind].total() > 0
    assert total("preemptions_total") == saw.preemptions > 0
    timed = total("time_to_first_token_seconds_count") + total("inter_token_latency_seconds_count")
    assert timed == total("request_output_tokens_sum") == total("output_tokens_total")
    assert total("migrations_total") == 0


@in_both
def test_when_everything_is_cancelled_the_gauges_reach_zero_with_no_new_traffic(rig, namespace):
    clients = rig[1][namespace]

    with clients.fill_slots_and_queue():
        assert all(map(clients.now, GAUGES))

    eventually(lambda: not any(map(clients.now, GAUGES)))


def test_random_prompts_that_wait_and_are_preempted_count_no_prefix_hits(rig):
    clients = rig[1][""]
    before = clients.now("ropeway_cached_prompt_tokens_total")

    finishes = clients.outgrow_the_cache()

    assert sum(finish.timings.preemptions for finish in finishes) > 0
    assert clients.now("ropeway_cached_prompt_tokens_total") == before


@in_both
def test_promtool_passes_the_metrics(rig, namespace):
    for target in rig[1][namespace].targets:
        # Its lint keeps colons for recording rules, but gateways read these names.
        promtool("check", "metrics", input=get(target, "/metrics").replace("vllm:", "vllm_"))


def test_promtool_passes_the_rules_and_their_unit_tests():
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", ALERT_TESTS)


def test_each_alert_has_its_own_section_of_the_runbook_and_a_unit_test(rig):
    [group] = rig[0].api("rules")["groups"]
    names = [rule["name"] for rule in group["rules"]]

    assert re.findall(r"^### (.*)", (ROOT / "docs/operations.md").read_text(), re.M) == names
    for name, rule in zip(names, group["rules"], strict=True):
        assert rule["annotations"]["runbook"] == f"docs/operations.md#{name.lower()}"
        assert rule["annotations"]["runbook"] in ALERT_TESTS.read_text()
        assert rule["health"] == "ok"


@in_both
def test_every_series_that_an_alert_or_the_tuning_table_names_is_exported(rig, namespace):
    rules = ALERTS.read_text()
    wanted = set(re.findall(r"\bropeway_\w+", rules))
    for name, reasons in re.findall(r'(\w+)\{reason=~?"(.*?)"', rules):
        wanted |= {f"{name} {reason}" for reason in reasons.split("|")}
    wanted |= {
        f"ropeway_{name}" for name in re.findall(r"`([a-z]+_[a-z_]+)[`{]", (ROOT / "docs/tuning.md").read_text())
    }

    exported = set()
    for series in rig[0].api("series", **{"match[]": f'{{job="ropeway", namespace="{namespace}"}}'}):
        name, reason = series["__name__"], series.get("reason")
        exported |= {name, name.removesuffix("_bucket"), f"{name} {reason}", f"ropeway_{reason}"}

    assert wanted - exported == {"ropeway_tls_certificate_expiry_timestamp_seconds"}, "these servers have no TLS"

// Each alert fires on its trouble, and not without it. promtool runs the rules over an hour of made-up series.

const assert = require("node:assert/strict");
const { spawnSync } = require("node:child_process");
const fs = require("node:fs");
const path = require("node:path");
const { test } = require("node:test");

const { scratch } = require("./mesh.js");

const RULES = path.resolve("ansible/roles/monitoring/files/weirline-alerts.yml");
const [ZERO, ONE, RISING] = ["0x70", "1x70", "0+5x70"];

/** All observations take over `bound` seconds, or none does. */
const slow = (name, bound) => [
  [`${name}_bucket`, ZERO, RISING, { le: bound }],
  [`${name}_bucket`, RISING, RISING, { le: "5" }],
  [`${name}_bucket`, RISING, RISING, { le: "+Inf" }],
];

/** For each alert, its series: a name, its values a minute apart in trouble and in peace, and further labels. */
const CASES = {
  WeirlineNodeDown: [["up", ZERO, ONE]],
  WeirlineNodeNotReady: [["weirline_ready", ZERO, ONE]],
  WeirlinePartitionsOffline: [["weirline_offline_partitions", ONE, ZERO]],
  WeirlineUnderReplicated: [["weirline_under_replicated_partitions", ONE, "0x60 1x9"]],
  WeirlineFollowersBehind: [["weirline_lagging_partitions", ONE, "0x60 1x9"]],
  WeirlineReplicaFenced: [["weirline_fenced_replicas", ONE, ZERO]],
  WeirlineDiskFull: [["weirline_disk_full_replicas", ONE, ZERO]],
  WeirlineTopicFull: [["weirline_topic_full_partitions", ONE, ZERO]],
  WeirlineDiskFilling: [["weirline_disk_free_bytes", "200e9-1e9x70", "200e9-1e6x70"]],
  WeirlinePublishSlow: slow("weirline_publish_seconds", "0.5"),
  WeirlineSyncSlow: slow("weirline_sync_seconds", "0.25"),
  WeirlineCoreStalls: [["weirline_executor_stalls_total", RISING, "0+1x70"]],
  WeirlineSubscriptionFallingBehind: [["weirline_subscription_lag_events", "5000+5x70", "5000-5x70"]],
  WeirlineNoConsumers: [
    ["weirline_subscription_lag_events", ONE, ONE],
    ["weirline_subscription_consumers", ZERO, ONE],
  ],
  WeirlineGroupFallingBehind: [["weirline_group_lag_events", "5000+5x70", "5000-5x70"]],
  WeirlineDeadLetters: [["weirline_subscription_dead_letters", ONE, ZERO]],
  WeirlineSinkStopped: [
    ["weirline_sink_state", ONE, ONE, { state: "paused" }],
    ["weirline_subscription_lag_events", ONE, ZERO],
  ],
  WeirlineRestoreHeld: [["weirline_restore_held", ONE, ZERO]],
  WeirlineEventsDropped: [["weirline_gap_events_total", RISING, ONE]],
  WeirlineManyRedeliveries: [
    ["weirline_redelivered_events_total", RISING, "0+1x70"],
    ["weirline_delivered_events_total", "0+10x70", "0+10x70"],
  ],
  WeirlineLeasesUnstable: [["weirline_fenced_writes_total", RISING, ONE]],
  WeirlineScheduledEventsLate: [["weirline_scheduled_overdue_seconds", "0+60x70", ONE]],
  WeirlineSchemaRefusals: [["weirline_schema_refusals_total", RISING, ONE]],
  WeirlineLinkDown: [
    ["weirline_link_up", ZERO, ONE],
    ["weirline_link_diverged", ZERO, ZERO],
  ],
  WeirlineLinkDiverged: [
    ["weirline_link_up", ZERO, ONE],
    ["weirline_link_diverged", ONE, ZERO],
  ],
  WeirlineLinkBehind: [
    ["weirline_link_up", ONE, ONE],
    ["weirline_link_lag_seconds", "0+30x70", ONE],
  ],
  WeirlineLinkIncomplete: [["weirline_link_problems", ONE, "0x60 1x9"]],
  WeirlineLinkLostEvents: [["weirline_link_lost_events_total", RISING, ONE]],
  WeirlineArchiveUnusable: [["weirline_archive_problems", ONE, ZERO]],
  WeirlineCompactionFailing: [["weirline_compaction_failures_total", RISING, "0x10 1x59"]],
  WeirlineCompactedRunsMissing: [["weirline_compaction_missing_runs", ONE, "0x60 1x9"]],
  // The test's clock starts at 1970.
  WeirlineBackupOld: [["weirline_backup_last_stored_timestamp_seconds", "-200000x70", ZERO]],
  WeirlineQuotaRefusals: [["weirline_quota_refusals_total", RISING, ONE]],
  WeirlineCertificateExpiring: [["weirline_certificate_expiry_timestamp_seconds", "1e6x70", "2e6x70"]],
  WeirlineCredentialReloadFailed: [["weirline_reload_failures_total", RISING, ONE]],
  WeirlineAuditTrailBehind: [["weirline_audit_backlog", ONE, "0x60 1x9"]],
  WeirlineAuditRecordsDropped: [["weirline_audit_dropped_total", RISING, ONE]],
};

function promtool(...args) {
  const { status, stdout, stderr } = spawnSync("promtool", args, { encoding: "utf8" });
  assert.equal(status, 0, stdout + stderr);
}

function scenario(alert, series, inTrouble) {
  const written = (labels) => Object.entries(labels).map(([label, value]) => `${label}="${value}"`);
  const input = ([name, trouble, peace, labels]) => ({
    series: `${name}{${written({ job: "weirline", instance: "a", ...labels })}}`,
    values: inTrouble ? trouble : peace,
  });
  const firing = { expr: 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: "70m" };
  const exp_samples = inTrouble ? [{ labels: `{alertname="${alert}"}`, value: 1 }] : [];
  return {
    name: alert,
    interval: "1m",
    input_series: series.map(input),
    promql_expr_test: [{ ...firing, exp_samples }],
  };
}

test("promtool accepts the rules", () => promtool("check", "rules", "--lint-fatal", RULES));

test("each alert fires in trouble and is silent in peace", (context) => {
  const alerts = [...fs.readFileSync(RULES, "utf8").matchAll(/- alert: (\w+)/g)].map(([, name]) => name);
  assert.deepEqual(Object.keys(CASES), alerts);
  const directory = scratch();
  context.after(() => fs.rmSync(directory, { recursive: true }));
  const tests = Object.entries(CASES).flatMap((it) => [scenario(...it, true), scenario(...it, false)]);
  fs.writeFileSync(`${directory}/test.yml`, JSON.stringify({ rule_files: [RULES], evaluation_interval: "5m", tests }));
  promtool("test", "rules", `${directory}/test.yml`);
});

---
# Prometheus alert rules for Weirline. They expect the nodes to be scraped under the job name "weirline".
groups:
  - name: weirline-availability
    rules:
      - alert: WeirlineNodeDown
        expr: up{job="weirline"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
          description: >-
            See the service's journal on that host. A 401 or 403 on the target means that the scrape token is no longer valid,
            and a 503 that the node is out of touch with the metadata leader.
      - alert: WeirlineNodeNotReady
        expr: weirline_ready == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} runs but cannot serve"
          description: "It is out of touch with the metadata leader. Check that a majority of the nodes are up and can reach each other."
      - alert: WeirlinePartitionsOffline
        expr: max without (instance) (weirline_offline_partitions) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} partitions have no live majority"
          description: "They take no events until enough of their nodes return. `weirline cluster status` shows which are down."
      - alert: WeirlineUnderReplicated
        expr: max without (instance) (weirline_under_replicated_partitions) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} partitions lack a replica"
          description: "Bring the missing node back, or remove it so that its replicas are made elsewhere."
      - alert: WeirlineFollowersBehind
        expr: weirline_lagging_partitions > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Followers of {{ $labels.instance }} are not keeping up"
          description: "Compare the nodes' sync latencies, and look for loss on the network between them."
      - alert: WeirlineReplicaFenced
        expr: weirline_fenced_replicas > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} fenced replicas"
          description: "Data is damaged or a disk has failed. The node's log names the file."
  - name: weirline-resources
    rules:
      - alert: WeirlineDiskFull
        expr: weirline_disk_full_replicas > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} refuses events for lack of space"
          description: "Add space, shorten a topic's retention, or let a stalled subscriber catch up."
      - alert: WeirlineTopicFull
        expr: sum without (instance) (weirline_topic_full_partitions) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Topic {{ $labels.topic }} of tenant {{ $labels.tenant }} refuses events at its retention_bytes"
          description: "`weirline cluster status` names the subscriptions that hold the space."
      - alert: WeirlineDiskFilling
        expr: weirline_disk_free_bytes < 2 * 2 ^ 30 or predict_linear(weirline_disk_free_bytes[1h], 4 * 3600) < 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.directory }} on {{ $labels.instance }} is running out of space"
          description: "It has under 2 GiB, or will be full within four hours at the last hour's rate."
      - alert: WeirlinePublishSlow
        expr: histogram_quantile(0.99, rate(weirline_publish_seconds_bucket[5m])) > 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Publishes at {{ $labels.instance }} take {{ $value | humanizeDuration }} at p99"
          description: "If syncs are slow too, it is the disk. Otherwise it is the followers or the network."
      - alert: WeirlineSyncSlow
        expr: histogram_quantile(0.99, rate(weirline_sync_seconds_bucket[5m])) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Syncs at {{ $labels.instance }} take {{ $value | humanizeDuration }} at p99"
          description: "The disk is saturated, shared or failing."
      - alert: WeirlineCoreStalls
        expr: increase(weirline_executor_stalls_total[5m]) > 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Cores of {{ $labels.instance }} keep stalling"
          description: "Look for other processes on its CPUs, a CPU quota, or swapping."
  - name: weirline-delivery
    rules:
      - alert: WeirlineSubscriptionFallingBehind
        expr: |
          sum without (instance) (weirline_subscription_lag_events) > 1000
          and sum without (instance) (weirline_subscription_lag_events)
            >= sum without (instance) (weirline_subscription_lag_events offset 10m)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.topic }}/{{ $labels.subscription }} is {{ $value }} events behind and not catching up"
          description: "Its consumers in tenant {{ $labels.tenant }} are stopped, failing or too few."
      - alert: WeirlineNoConsumers
        expr: |
          sum without (instance) (weirline_subscription_lag_events) > 0
          and sum without (instance) (weirline_subscription_consumers) == 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} events wait in {{ $labels.topic }}/{{ $labels.subscription }}, and nobody consumes them"
          description: "Start its consumers in tenant {{ $labels.tenant }}, or delete it. It holds back retention."
      - alert: WeirlineGroupFallingBehind
        expr: |
          sum without (instance) (weirline_group_lag_events) > 1000
          and sum without (instance) (weirline_group_lag_events)
            >= sum without (instance) (weirline_group_lag_events offset 10m)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Kafka group {{ $labels.group }} is {{ $value }} events behind in {{ $labels.topic }} and not catching up"
          description: "Its consumers in tenant {{ $labels.tenant }} are stopped, failing or too few. Delete a group that nobody uses."
      - alert: WeirlineDeadLetters
        expr: sum without (instance) (weirline_subscription_dead_letters) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.topic }}/{{ $labels.subscription }} has {{ $value }} dead letters"
          description: "Read their reasons in the console or with `weirline dlq list`, then replay or purge them."
      - alert: WeirlineSinkStopped
        expr: |
          max without (instance) (weirline_sink_state{state=~"failing|paused|suspended"}) > 0
          and ignoring (state) sum without (instance) (weirline_subscription_lag_events) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The webhook of {{ $labels.topic }}/{{ $labels.subscription }} is {{ $labels.state }}, and events wait"
          description: "`weirline subscription show` in tenant {{ $labels.tenant }} gives the cause and the last error."
      - alert: WeirlineRestoreHeld
        expr: max without (instance) (weirline_restore_held) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A restore still holds its sinks, retention and tokens"
          description: "Look at `weirline restore --held`, then run `weirline restore --resume`."
      - alert: WeirlineEventsDropped
        expr: increase(weirline_gap_events_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Retention dropped events that a subscriber had not settled"
          description: "A topic with on_full = drop_oldest reached its retention_bytes."
      - alert: WeirlineManyRedeliveries
        expr: |
          sum without (instance) (rate(weirline_redelivered_events_total[5m]))
            > 0.25 * sum without (instance) (rate(weirline_delivered_events_total[5m]))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Over a quarter of the deliveries are retries"
          description: "Consumers are failing, or need longer than their ack timeout."
      - alert: WeirlineLeasesUnstable
        expr: increase(weirline_fenced_writes_total[10m]) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps writing to cursors whose lease it has lost"
          description: "Nothing is lost, but events are delivered twice. Look for stalls and for loss on the network."
      - alert: WeirlineScheduledEventsLate
        expr: max without (instance) (weirline_scheduled_overdue_seconds) > 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Scheduled events of {{ $labels.topic }} are {{ $value | humanizeDuration }} late"
          description: "None is lost. See whether the topic in tenant {{ $labels.tenant }} is full, lacks a majority, or is held by a restore."
      - alert: WeirlineSchemaRefusals
        expr: sum without (instance) (rate(weirline_schema_refusals_total[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.topic }} keeps refusing events that break its schemas"
          description: "A publisher in tenant {{ $labels.tenant }} sends data that does not fit. Each refusal tells it which field."
  - name: weirline-links
    rules:
      - alert: WeirlineLinkDown
        expr: |
          max without (instance) (weirline_link_up) == 0
          unless max without (instance) (weirline_link_diverged) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Link {{ $labels.link }} of tenant {{ $labels.tenant }} is not copying"
          description: "The console's Links page gives the cause. The source keeps what has not been copied, so its disks fill meanwhile."
      - alert: WeirlineLinkDiverged
        expr: max without (instance) (weirline_link_diverged) > 0
        labels:
          severity: critical
        annotations:
          summary: "Link {{ $labels.link }} of tenant {{ $labels.tenant }} has stopped, because its source has another history"
          description: "The source was restored or made anew. Promote the link to keep the mirrors, or delete them to copy again."
      - alert: WeirlineLinkBehind
        expr: |
          max without (instance) (weirline_link_lag_seconds) > 300
          and max without (instance) (weirline_link_up) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Link {{ $labels.link }} of tenant {{ $labels.tenant }} is {{ $value | humanizeDuration }} behind"
          description: "A failover now would lose that much. Look at the network between the clusters, and at the disks of this one."
      - alert: WeirlineLinkIncomplete
        expr: max without (instance) (weirline_link_problems) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Link {{ $labels.link }} of tenant {{ $labels.tenant }} does not mirror {{ $value }} topics in full"
          description: "The console's Links page names each with its cause."
      - alert: WeirlineLinkLostEvents
        expr: sum without (instance) (increase(weirline_link_lost_events_total[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The source of link {{ $labels.link }} deleted events before they were copied"
          description: "A topic there was purged, or reached its retention_bytes with on_full = drop_oldest."
  - name: weirline-storage
    rules:
      - alert: WeirlineArchiveUnusable
        expr: weirline_archive_problems > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot use the archive"
          description: "`GET /v1/cluster/health` gives the cause. Events stay on the disks meanwhile, and reads of archived ones may fail."
      - alert: WeirlineCompactionFailing
        expr: increase(weirline_compaction_failures_total[30m]) > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "Compaction keeps failing on {{ $labels.instance }}"
          description: "Its log names the partition and the cause. Nothing is lost, but the topic grows."
      - alert: WeirlineCompactedRunsMissing
        expr: weirline_compaction_missing_runs > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} lacks {{ $value }} files of compacted topics"
          description: "It copies them from the other replicas. See that those are up, and that it has room."
      - alert: WeirlineBackupOld
        expr: time() - max without (instance) (weirline_backup_last_stored_timestamp_seconds) > 2 * 86400
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The last backup is {{ $value | humanizeDuration }} old"
          description: "See why `weirline backup` no longer runs or ends. A cluster that has never had a backup raises no alert."
  - name: weirline-security
    rules:
      - alert: WeirlineQuotaRefusals
        expr: sum without (instance) (rate(weirline_quota_refusals_total[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Tenant {{ $labels.tenant }} keeps meeting its quota {{ $labels.quota }}"
          description: "Slow the client down, or raise the quota."
      - alert: WeirlineCertificateExpiring
        expr: weirline_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "Certificate {{ $labels.certificate }} of {{ $labels.instance }} expires within two weeks"
          description: "Renew it and replace the files. The node rereads them without a restart."
      - alert: WeirlineCredentialReloadFailed
        expr: increase(weirline_reload_failures_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} could not use a changed file or fetch an issuer's keys"
          description: "It goes on with the old one. Its log says what is wrong with the new."
      - alert: WeirlineAuditTrailBehind
        expr: max without (instance) (min_over_time(weirline_audit_backlog[5m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Records of changes wait for the audit trail"
          description: "Its topic has no majority or no room. None is lost, but changes are refused once 16 MiB wait."
      - alert: WeirlineAuditRecordsDropped
        expr: increase(weirline_audit_dropped_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} dropped records of denials"
          description: "They came faster than the trail could be written."

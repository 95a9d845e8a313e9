// The parts of the API's answers that the console reads. /openapi.json describes them in full.

/**
 * @typedef {object} Caller
 * @property {string} tenant
 * @property {boolean} operator
 * @property {boolean} monitor
 * @property {{topics: string, actions: string[], subscriptions?: string | null}[]} grants
 *
 * @typedef {object} ClusterNode
 * @property {number} id
 * @property {string} http
 * @property {string} state
 * @property {boolean} live
 * @property {number} cores
 * @property {string} version
 * @property {number | null} leaders
 * @property {number} replicas
 *
 * @typedef {object} Cluster
 * @property {string} name
 * @property {number} node
 * @property {number | null} metadata_leader
 * @property {ClusterNode[]} nodes
 * @property {number | null} moving_partitions
 * @property {number | null} under_replicated_partitions
 * @property {number} full_partitions
 *
 * @typedef {"appended_events" | "appended_bytes" | "delivered_events" | "redelivered_events"} Total
 * @typedef {"publish_latency" | "sync_latency" | "delivery_latency"} Latency
 * @typedef {{id: number, clock_ms: number} & Record<Total, number> & Record<Latency, number[]>} NodeStats
 * @typedef {{bucket_bounds_ms: number[], nodes: NodeStats[]}} Stats
 *
 * @typedef {object} Partition
 * @property {number} partition
 * @property {number | null} leader
 * @property {number[]} replicas
 * @property {number[]} in_step
 * @property {number | null} start_offset
 * @property {number | null} end_offset
 * @property {number | null} stored_bytes
 * @property {boolean} [full]
 * @property {string} [problem]
 * @property {number} [compacted_offset]
 * @property {number} [local_start_offset]
 * @property {number} [archived_bytes]
 *
 * @typedef {object} Topic
 * @property {string} name
 * @property {number} partitions
 * @property {number} replicas
 * @property {number | null} retention_ms
 * @property {number | null} retention_bytes
 * @property {string} on_full
 * @property {number} dedup_window_ms
 * @property {string[]} required_attributes
 * @property {string} order
 * @property {number | null} [local_retention_ms]
 * @property {boolean} [compact]
 * @property {boolean} [expire_keys]
 * @property {number} [delete_retention_ms]
 * @property {string} [link]
 * @property {{partitions: number, at: string}[]} [growths]
 * @property {Partition[]} [partition_states]
 *
 * @typedef {object} Cursor
 * @property {string} [topic]
 * @property {string | null} subscriber
 * @property {number} partition
 * @property {number} offset
 * @property {number | null} end_offset
 * @property {number | null} lag
 * @property {number | null} holder
 *
 * @typedef {"active" | "failing" | "paused" | "suspended" | "held"} SinkState
 *
 * @typedef {object} Sink
 * @property {string} url
 * @property {SinkState} state
 * @property {"gone" | "token_revoked" | "secrets_missing" | null} suspended_because
 * @property {string | null} last_error
 * @property {string | null} last_error_at
 * @property {string | null} retry_at
 *
 * @typedef {object} Subscription
 * @property {string} name
 * @property {string} topic
 * @property {string} mode
 * @property {boolean} ordered
 * @property {unknown[]} filters
 * @property {number} max_attempts
 * @property {number} ack_timeout_ms
 * @property {number} filter_errors
 * @property {string | null} last_filter_error
 * @property {Sink | null} sink
 * @property {number} subscribers
 * @property {number | null} lag
 * @property {number} dead_letters
 * @property {number} exhausted
 * @property {number} expired
 * @property {number} dropped
 * @property {Cursor[]} cursors
 * @property {number[]} backoff_ms
 * @property {string | null} [topics]
 * @property {string[]} [matched_topics]
 * @property {string} [link]
 *
 * @typedef {object} Group
 * @property {string} name
 * @property {string} topic
 * @property {string} protocol
 * @property {string} state
 * @property {number} members
 * @property {number | null} lag
 * @property {{partition: number, offset: number, end_offset: number | null, lag: number | null}[]} commits
 *
 * @typedef {object} TopicRow
 * @property {Topic} topic
 * @property {number} unavailable_partitions
 * @property {number} full_partitions
 * @property {number} under_replicated_partitions
 * @property {number | null} events
 * @property {number | null} stored_bytes
 * @property {number} subscriptions
 * @property {number | null} lag
 * @property {number | null} dead_letters
 * @property {number} troubled_sinks
 *
 * @typedef {object} SubscriptionRow
 * @property {string} name
 * @property {string} topic
 * @property {string | null} [topics]
 * @property {string} [link]
 * @property {string | null} mode
 * @property {SinkState | null} sink_state
 * @property {string | null} group_state
 * @property {number} subscribers
 * @property {number | null} lag
 * @property {number | null} dead_letters
 *
 * @typedef {{topics: TopicRow[], matched: number, total: number}} TopicRows
 * @typedef {{subscriptions: SubscriptionRow[], matched: number, total: number, complete: boolean}} SubscriptionRows
 *
 * @typedef {object} Consumer
 * @property {string | null} subscriber
 * @property {string} kind
 * @property {string | null} address
 * @property {number[]} nodes
 * @property {number} open_deliveries
 * @property {number} idle_ms
 *
 * @typedef {{consumers: Consumer[], oldest_unsettled_age_ms: number | null, complete: boolean}} Consumers
 *
 * @typedef {object} Replay
 * @property {number} id
 * @property {"running" | "done" | "cancelled"} state
 * @property {string} from
 * @property {string} to
 * @property {unknown[] | null} filters
 * @property {string | null} subscriber
 * @property {string | null} topic
 * @property {number | null} events
 * @property {number | null} remaining
 *
 * @typedef {{problem: string | null, lag_events: number | null, lag_seconds: number | null}} Copying
 * @typedef {"connecting" | "running" | "failing" | "diverged" | "held" | "suspended" | "promoted"} LinkState
 * @typedef {{name: string, server: string, topics: string, tenant?: string | null, state: LinkState}} LinkHead
 * @typedef {LinkHead & Copying & {mirrors: (Copying & {topic: string})[]}} Link
 *
 * @typedef {object} StoredEvent An `event` is always its JSON text.
 * @property {number} partition
 * @property {number} offset
 * @property {string} stored_at
 * @property {number} [data_omitted_bytes]
 * @property {string} event
 *
 * @typedef {object} History
 * @property {StoredEvent[]} events
 * @property {string} older
 * @property {string} newer
 * @property {boolean} has_older
 * @property {boolean} has_newer
 * @property {{partition: number, reason: string}[]} gaps
 *
 * @typedef {{deliver_after: string, event: string}} Scheduled
 *
 * @typedef {object} Reasons
 * @property {number} total
 * @property {number} read
 * @property {number} matched
 * @property {number} from_sequence
 * @property {number} until_sequence
 * @property {{reason: string, count: number, last_time: string}[]} reasons
 *
 * @typedef {object} DeadLetter
 * @property {number} sequence
 * @property {string} [topic]
 * @property {number} partition
 * @property {number} offset
 * @property {number} attempts
 * @property {string} reason
 * @property {string | null} subscriber
 * @property {string} time
 * @property {string} event
 *
 * @typedef {object} Delivery
 * @property {string} subscription
 * @property {string | null} subscriber
 * @property {"waiting" | "retrying" | "settled" | "dead_lettered" | "filtered"} state
 * @property {"acked" | "expired" | "purged" | "skipped"} [outcome]
 * @property {number} attempts
 * @property {boolean} replayed
 * @property {string} [reason]
 * @property {string} [retry_at]
 * @property {number} [sequence]
 * @property {string} [topics]
 *
 * @typedef {object} TracedEvent
 * @property {string} topic
 * @property {number} partition
 * @property {number} offset
 * @property {string} stored_at
 * @property {"none" | "found" | "missing" | "cycle"} cause
 * @property {number | null} parent
 * @property {number[]} children
 * @property {number} depth
 * @property {Delivery[]} deliveries
 * @property {number} deliveries_omitted
 * @property {number} [data_omitted_bytes]
 * @property {string} event
 *
 * @typedef {object} Trace
 * @property {TracedEvent[]} events
 * @property {boolean} truncated
 * @property {boolean} restricted
 * @property {number} gaps_omitted
 * @property {{topic: string, partition: number, reason: string}[]} gaps
 *
 * @typedef {object} Visit What a page is given.
 * @property {HTMLElement} main Where it draws.
 * @property {string[]} names The variable parts of its address.
 * @property {URLSearchParams} query
 * @property {AbortSignal} left Aborted when the user goes elsewhere.
 */

export {};

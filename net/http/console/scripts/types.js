// The parts of the API's answers that the console reads. /openapi.json describes them in full.

/**
 * @typedef {{id: string, source: string, type: string, [attribute: string]: unknown}} CloudEvent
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
 *
 * @typedef {object} Topic
 * @property {string} name
 * @property {number} partitions
 * @property {number} replicas
 * @property {number | null} retention_ms
 * @property {Partition[]} [partition_states]
 *
 * @typedef {object} Cursor
 * @property {string | null} subscriber
 * @property {number} partition
 * @property {number} offset
 * @property {number | null} end_offset
 * @property {number | null} lag
 * @property {number | null} holder
 *
 * @typedef {object} Sink
 * @property {string} url
 * @property {"active" | "failing" | "paused" | "suspended" | "held"} state
 * @property {"gone" | "token_revoked" | null} suspended_because
 * @property {string | null} last_error
 * @property {string | null} last_error_at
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
 *
 * @typedef {object} Group
 * @property {string} name
 * @property {string} topic
 * @property {string} protocol
 * @property {string} state
 * @property {number} members
 * @property {number | null} lag
 * @property {unknown[]} commits
 *
 * @typedef {{events: {offset: number, event: CloudEvent}[], next_offset: number}} EventPage
 *
 * @typedef {object} DeadLetter
 * @property {number} partition
 * @property {number} offset
 * @property {number} attempts
 * @property {string} reason
 * @property {string | null} subscriber
 * @property {string} time
 * @property {CloudEvent} event
 *
 * @typedef {object} Delivery
 * @property {string} subscription
 * @property {string | null} subscriber
 * @property {"waiting" | "retrying" | "settled" | "dead_lettered" | "filtered"} state
 * @property {"acked" | "expired" | "purged" | "skipped"} [outcome]
 * @property {number} attempts
 * @property {boolean} replayed
 * @property {string} [reason]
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
 * @property {CloudEvent} event
 *
 * @typedef {object} Trace
 * @property {TracedEvent[]} events
 * @property {boolean} truncated
 * @property {{topic: string, partition: number, reason: string}[]} gaps
 *
 * @typedef {object} Visit What a page is given.
 * @property {HTMLElement} main Where it draws.
 * @property {string[]} names The variable parts of its address.
 * @property {URLSearchParams} query
 * @property {AbortSignal} left Aborted when the user goes elsewhere.
 */

export {};

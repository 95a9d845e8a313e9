//! The route table. Routing, `Allow`, the OpenAPI document and the tests all come from it.
//!
//! To add a route, add a row here, and a handler under `resources/`. The types that it takes and gives derive
//! `JsonSchema`, and a new parameter gets a row in `openapi/parameters.rs`.

use weirline_agents::{AgentView, TaskRecord};
use weirline_backup::HoldView;
use weirline_broker::Action::{Consume, Describe, Inspect, Manage, Publish, Subscribe};
use weirline_broker::delivery::{
    ConsumerList, DeadLetter, DeadLetterPage, DeadLetterReasons, DeadLetterSelection, PullRequest, PurgeAnswer,
    ReplayAnswer, ReplayRequest, ReplayView, SeekAnswer, SeekRequest, SettleAnswer, SettleRequest, SubscriberRequest,
    SubscriberView, SubscriptionRequest, SubscriptionView,
};
use weirline_broker::{
    ClusterHealth, ClusterStats, ClusterStatus, ContextView, TenantRequest, TenantView, TokenRequest, TokenView,
    TopicRequest, TopicView,
};
use weirline_services::Trace;
use weirline_services::links::{LinkRequest, LinkView};
use weirline_services::overview::{History, SubscriptionRows, TopicRows};

use crate::mount;
use crate::openapi::shapes::{
    AgentCard, EventPage, JsonRpc, OpenApi, PublishAnswer, PullAnswer, SchemaDocument, Status, Task,
};
use crate::resources::{
    agents, backup, browse, cluster, dead_letters, deliveries, node, publish, replays, requests, stream, subscribers,
    subscriptions, tenants, topics,
};
use crate::resources::{console, links, observe, overview, scheduled, schemas};
use crate::route::Access::{Admitted, Granted, Monitor, Operator, Public};
use crate::route::Content::{Event, Events, Text};
use crate::route::{Route, joined, json, list};

macro_rules! route {
    ($method:ident $pattern:expr, $operation:expr, $access:expr, $handler:path, $summary:literal) => {
        Route::new((stringify!($method), $pattern), $operation, $access, |call| Box::pin($handler(call)), $summary)
    };
}

/// Every route of the HTTP API.
pub static ROUTES: &[Route] =
    &joined::<{ OTHERS.len() + 2 * OF_ONE_TOPIC.len() }>(&[OTHERS, OF_ONE_TOPIC, OF_MANY_TOPICS]);

#[rustfmt::skip]
const OTHERS: &[Route] = &[
    route!(GET "/healthz", "health",
        Public, node::health, "Check that the process answers")
        .gives(json::<Status>()),
    route!(GET "/readyz", "ready",
        Public, node::ready, "Check that the node can serve")
        .gives(json::<Status>()),
    route!(GET "/openapi.json", "openapi",
        Public, node::openapi, "Get this document")
        .gives(json::<OpenApi>()),
    route!(GET "/metrics", "metrics",
        Monitor, node::metrics, "Get the node's metrics")
        .gives(Text(node::METRICS_TYPE)),

    route!(GET "/", "home",
        Public, console::page, "Get the web console")
        .gives(Text(console::PAGE_TYPE)),
    route!(GET "/console", "console",
        Public, console::page, "Get the web console")
        .gives(Text(console::PAGE_TYPE)),
    route!(GET "/console/", "consoleWithSlash",
        Public, console::page, "Get the web console")
        .gives(Text(console::PAGE_TYPE)),
    route!(GET "/console/style.css", "consoleStyle",
        Public, console::style, "Get the console's style sheet")
        .gives(Text(console::STYLE_TYPE)),
    route!(GET "/console/scripts/{script}", "consoleScript",
        Public, console::script, "Get one of the console's scripts")
        .gives(Text(console::SCRIPT_TYPE)),
    route!(GET "/v1/trace/{correlationid}", "trace",
        Admitted, observe::trace, "Get a flow's events as a causation tree, from the topics that the caller may consume")
        .query(&["max"]).gives(json::<Trace>()),
    route!(GET "/v1/overview/topics", "overviewOfTopics",
        Admitted, overview::topics, "Search and sort topics, each with its state, size, lag and dead letters")
        .query(&["search", "only", "sort", "skip", "max"]).gives(json::<TopicRows>()),
    route!(GET "/v1/overview/subscriptions", "overviewOfSubscriptions",
        Admitted, overview::subscriptions, "Search and sort the subscriptions and Kafka groups of all topics")
        .query(&["search", "only", "sort", "skip", "max"]).gives(json::<SubscriptionRows>()),
    route!(GET "/v1/topics/{topic}/history", "history",
        Granted(Consume), overview::history, "Page through or search the events of all partitions, the newest first")
        .query(&["in_partition", "search", "before", "after", "max"]).gives(json::<History>()),
    route!(GET "/v1/cluster/stats", "getClusterStats",
        Monitor, observe::stats, "Get every node's running totals and latency counts")
        .gives(json::<ClusterStats>()),

    route!(GET "/v1/cluster", "getCluster",
        Admitted, cluster::show, "Get the cluster's members and addresses")
        .gives(json::<ClusterStatus>()),
    route!(GET "/v1/cluster/health", "getClusterHealth",
        Operator, cluster::health, "Ask every node whether its replicas are caught up")
        .gives(json::<ClusterHealth>()),
    route!(POST "/v1/cluster/nodes/{node}/drain", "drainNode",
        Operator, cluster::drain, "Start moving replicas off a node")
        .gives(json::<ClusterStatus>()),
    route!(POST "/v1/cluster/nodes/{node}/resume", "resumeNode",
        Operator, cluster::resume, "End a drain or a removal")
        .gives(json::<ClusterStatus>()),
    route!(DELETE "/v1/cluster/nodes/{node}", "removeNode",
        Operator, cluster::remove, "Start removing a node; it leaves the list once it holds nothing")
        .gives(json::<ClusterStatus>()),

    route!(GET "/v1/whoami", "whoami",
        Admitted, tenants::whoami, "Get the caller's tenant and grants")
        .gives(json::<ContextView>()),
    route!(GET "/v1/tenants", "listTenants",
        Operator, tenants::list, "List tenants")
        .gives(list::<TenantView>("tenants")),
    route!(PUT "/v1/tenants/{tenant}", "putTenant",
        Operator, tenants::put, "Create a tenant, or change its quotas")
        .takes(json::<TenantRequest>()).gives(json::<TenantView>()),
    route!(GET "/v1/tenants/{tenant}", "getTenant",
        Operator, tenants::show, "Get a tenant's quotas and usage")
        .gives(json::<TenantView>()),
    route!(DELETE "/v1/tenants/{tenant}", "deleteTenant",
        Operator, tenants::delete, "Delete a tenant that has no topics, and revoke its tokens"),
    route!(POST "/v1/tenants/{tenant}/tokens", "createToken",
        Operator, tenants::create_token, "Make a token; its secret is shown this once")
        .takes(json::<TokenRequest>()).gives(json::<TokenView>()),
    route!(GET "/v1/tenants/{tenant}/tokens", "listTokens",
        Operator, tenants::list_tokens, "List a tenant's tokens, without their secrets")
        .gives(list::<TokenView>("tokens")),
    route!(GET "/v1/tenants/{tenant}/tokens/{token}", "getToken",
        Operator, tenants::show_token, "Get a token, without its secret")
        .gives(json::<TokenView>()),
    route!(DELETE "/v1/tenants/{tenant}/tokens/{token}", "revokeToken",
        Operator, tenants::revoke_token, "Revoke a token, and end its streams"),

    route!(GET "/v1/backup", "takeSnapshot",
        Operator, backup::snapshot, "Take a backup's snapshot: the metadata, and where each partition ends")
        .query(&["backup"]).gives(Text(backup::MEDIA_TYPE)),
    route!(GET "/v1/backup/pieces", "exportPiece",
        Operator, backup::export, "Get the next piece of a partition for a backup")
        .query(&["log", "offset", "until", "rewrites"]).gives(Text(backup::MEDIA_TYPE)),
    route!(POST "/v1/backup/progress", "reportBackup",
        Operator, backup::report, "Say what a backup has yet to copy, which retention and compaction leave alone")
        .takes(Text(backup::MEDIA_TYPE)),
    route!(POST "/v1/restore/topics/{topic}/begin", "beginTopicRestore",
        Operator, backup::begin_topic, "Make the partitions of one topic of a snapshot, and say where its logs go")
        .query(&["as"]).takes(Text(backup::MEDIA_TYPE)).gives(Text(backup::MEDIA_TYPE)),
    route!(POST "/v1/restore/begin", "beginRestore",
        Operator, backup::begin, "Make a snapshot's partitions, in a cluster that has no topics")
        .takes(Text(backup::MEDIA_TYPE)),
    route!(POST "/v1/restore/pieces", "importPiece",
        Operator, backup::import, "Store a piece of a partition that is being restored")
        .takes(Text(backup::MEDIA_TYPE)),
    route!(POST "/v1/restore/finish", "finishRestore",
        Operator, backup::finish, "Put a snapshot's metadata in force, once its partitions are whole")
        .query(&["topic_id"]).takes(Text(backup::MEDIA_TYPE)),
    route!(GET "/v1/restore", "getRestoreHold",
        Operator, backup::hold, "List the sinks, retention and tokens that a restore holds")
        .gives(json::<HoldView>()),
    route!(POST "/v1/restore/resume", "resumeRestore",
        Operator, backup::resume, "Release what a restore holds, and list it")
        .gives(json::<HoldView>()),

    route!(GET "/v1/topics", "listTopics",
        Admitted, topics::list, "List topics")
        .gives(list::<TopicView>("topics")),
    route!(PUT "/v1/topics/{topic}", "putTopic",
        Granted(Manage), topics::put, "Create or update a topic")
        .takes(json::<TopicRequest>()).gives(json::<TopicView>()),
    route!(GET "/v1/topics/{topic}", "getTopic",
        Granted(Describe), topics::show, "Get a topic and the state of its partitions")
        .gives(json::<TopicView>()),
    route!(DELETE "/v1/topics/{topic}", "deleteTopic",
        Granted(Manage), topics::delete, "Delete a topic with its events and subscriptions"),
    route!(POST "/v1/topics/{topic}/purge", "purgeTopic",
        Granted(Manage), topics::purge, "Delete a topic's events, settled or not, and keep all else")
        .takes(json::<topics::PurgeRequest>()).gives(json::<PurgeAnswer>()),
    route!(GET "/v1/topics/{topic}/schemas", "listSchemas",
        Granted(Describe), schemas::list, "List a topic's JSON Schemas")
        .gives(list::<weirline_broker::SchemaView>("schemas")),
    route!(PUT "/v1/topics/{topic}/schemas/{event_type}", "putSchema",
        Granted(Manage), schemas::put, "Hold the data of a type's events to a JSON Schema")
        .query(&["force", "dry_run"]).takes(json::<SchemaDocument>()).gives(json::<weirline_broker::SchemaView>()),
    route!(GET "/v1/topics/{topic}/schemas/{event_type}", "getSchema",
        Granted(Describe), schemas::show, "Get the JSON Schema of an event type")
        .gives(json::<weirline_broker::SchemaView>()),
    route!(DELETE "/v1/topics/{topic}/schemas/{event_type}", "deleteSchema",
        Granted(Manage), schemas::delete, "Stop checking the events of a type"),

    route!(POST "/v1/topics/{topic}/events", "publish",
        Granted(Publish), publish::publish, "Publish events; answers once they are durable")
        .query(&["dedup", "producer", "sequence"]).takes(Events).gives(json::<PublishAnswer>()),
    route!(OPTIONS "/v1/topics/{topic}/events", "consentToWebhook",
        Granted(Publish), publish::consent, "Answer the handshake of a CloudEvents webhook sender")
        .gives(json::<Status>()),
    route!(POST "/v1/topics/{topic}/requests", "request",
        Granted(Publish), requests::request, "Publish one event, and wait for its reply")
        .query(&["timeout_ms"]).takes(Events).gives(Event).consumes(),

    route!(GET "/v1/topics/{topic}/partitions/{partition}/events", "browse",
        Granted(Consume), browse::browse, "Read a partition without moving a cursor")
        .query(&["offset", "since", "max"]).gives(json::<EventPage>()),
    route!(GET "/v1/topics/{topic}/events", "findEvents",
        Granted(Consume), browse::find, "Find the stored events that have an `id`")
        .query(&["id", "source"]).gives(json::<weirline_broker::FoundEvents>()),
    route!(GET "/v1/topics/{topic}/scheduled", "listScheduled",
        Granted(Consume), scheduled::list, "List the events that wait for their `deliverafter`, the earliest first")
        .query(&["source", "id", "after", "max"]).gives(json::<weirline_services::schedules::ScheduledPage>()),
    route!(DELETE "/v1/topics/{topic}/scheduled", "cancelScheduled",
        Granted(Publish), scheduled::cancel, "Cancel a scheduled event, by its `source` and `id`")
        .query(&["source", "id"]).gives(json::<scheduled::CancelAnswer>()),
    route!(GET "/v1/topics/{topic}/keys/{key}", "getKey",
        Granted(Consume), crate::resources::keys::get, "Get the latest event of a key in a compacted topic")
        .gives(json::<crate::openapi::shapes::KeyEvent>()),

    route!(GET "/v1/topics/{topic}/subscriptions", "listSubscriptions",
        Granted(Inspect), subscriptions::list, "List a topic's subscriptions")
        .gives(json::<subscriptions::SubscriptionList>()),
    route!(GET "/v1/subscriptions", "listSubscriptionsOverTopics",
        Admitted, subscriptions::list_wildcards, "List the subscriptions over many topics")
        .gives(json::<subscriptions::WildcardList>()),

    route!(GET "/v1/links", "listLinks",
        Admitted, links::list, "List the links that mirror other clusters' topics here")
        .gives(list::<LinkView>("links")),
    route!(PUT "/v1/links/{link}", "putLink",
        Admitted, links::put, "Create or change a link")
        .takes(json::<LinkRequest>()).gives(json::<LinkView>()),
    route!(GET "/v1/links/{link}", "getLink",
        Admitted, links::show, "Get a link, with its state and its lag")
        .gives(json::<LinkView>()),
    route!(DELETE "/v1/links/{link}", "deleteLink",
        Admitted, links::delete, "Delete a link, and leave its mirrors as they are"),
    route!(POST "/v1/links/{link}/promote", "promoteLink",
        Admitted, links::promote, "Make a link's mirrors this cluster's own topics")
        .takes(json::<links::PromoteRequest>()).gives(json::<LinkView>()),

    route!(GET "/v1/agents", "listAgents",
        Admitted, agents::list, "List agents")
        .gives(list::<AgentView>("agents")),
    route!(PUT "/v1/agents/{agent}", "putAgent",
        Granted(Manage), agents::put, "Create an agent or change its card")
        .takes(json::<AgentCard>()).gives(json::<AgentView>()),
    route!(GET "/v1/agents/{agent}", "getAgent",
        Granted(Describe), agents::show, "Get an agent, and whether it has workers")
        .gives(json::<AgentView>()),
    route!(DELETE "/v1/agents/{agent}", "deleteAgent",
        Granted(Manage), agents::delete, "Delete an agent with its topics and tasks"),
    route!(GET "/v1/agents/{agent}/tasks/{task}", "getTask",
        Granted(Inspect), agents::task, "Get a task's state, and the message that awaits an answer")
        .gives(json::<TaskRecord>()),
    route!(GET "/v1/agents/{agent}/tasks/{task}/content", "getTaskContent",
        Granted(Inspect), agents::content, "Get a task with its history and artifacts")
        .gives(json::<Task>()),

    route!(GET "/a2a/{agent}/.well-known/agent-card.json", "getAgentCard",
        Granted(Describe), mount::forward, "Get an agent's card")
        .query(&["A2A-Version"]).gives(json::<AgentCard>()),
    route!(POST "/a2a/{agent}/", "callAgent",
        Granted(Describe), mount::forward, "Call an agent by A2A's JSON-RPC binding")
        .query(&["A2A-Version"]).takes(json::<JsonRpc>()).gives(json::<JsonRpc>()),
    route!(POST "/a2a/{agent}", "callAgentWithoutSlash",
        Granted(Describe), mount::forward, "The same, for clients that drop the slash")
        .query(&["A2A-Version"]).takes(json::<JsonRpc>()).gives(json::<JsonRpc>()),
];

/// The routes of a subscription, below `$base`. `$topic` is where a dead letter's path names its topic.
#[rustfmt::skip]
macro_rules! subscription_routes { ($base:literal, $topic:literal, $suffix:literal) => { &[
    route!(PUT $base, concat!("putSubscription", $suffix),
        Granted(Subscribe), subscriptions::put, "Create or update a subscription")
        .takes(json::<SubscriptionRequest>()).gives(json::<SubscriptionView>()),
    route!(GET $base, concat!("getSubscription", $suffix),
        Granted(Inspect), subscriptions::show, "Get a subscription, its cursors and its lag")
        .gives(json::<SubscriptionView>()),
    route!(DELETE $base, concat!("deleteSubscription", $suffix),
        Granted(Subscribe), subscriptions::delete, "Delete a subscription"),
    route!(GET concat!($base, "/consumers"), concat!("listConsumers", $suffix),
        Granted(Inspect), subscriptions::consumers, "List who is consuming, with the age of the oldest unsettled event")
        .gives(json::<ConsumerList>()),
    route!(POST concat!($base, "/seek"), concat!("seek", $suffix),
        Granted(Subscribe), subscriptions::seek, "Move cursors, which starts a new epoch")
        .takes(json::<SeekRequest>()).gives(json::<SeekAnswer>()),

    route!(GET concat!($base, "/subscribers"), concat!("listSubscribers", $suffix),
        Granted(Consume), subscribers::list, "List a subscription's subscribers")
        .gives(list::<SubscriberView>("subscribers")),
    route!(PUT concat!($base, "/subscribers/{id}"), concat!("putSubscriber", $suffix),
        Granted(Consume), subscribers::put, "Create or update a subscriber")
        .takes(json::<SubscriberRequest>()).gives(json::<SubscriberView>()),
    route!(GET concat!($base, "/subscribers/{id}"), concat!("getSubscriber", $suffix),
        Granted(Consume), subscribers::show, "Get a subscriber")
        .gives(json::<SubscriberView>()),
    route!(DELETE concat!($base, "/subscribers/{id}"), concat!("deleteSubscriber", $suffix),
        Granted(Consume), subscribers::delete, "Delete a subscriber and its cursors"),

    route!(POST concat!($base, "/pull"), concat!("pull", $suffix),
        Granted(Consume), deliveries::pull, "Take deliveries, waiting for the first if asked to")
        .takes(json::<PullRequest>()).gives(json::<PullAnswer>()).consumes(),

    route!(GET concat!($base, "/stream"), concat!("stream", $suffix),
        Granted(Consume), stream::open, "Take deliveries as Server-Sent Events")
        .query(&["subscriber", "prefetch"]).gives(Text(stream::MEDIA_TYPE)).consumes(),

    route!(POST concat!($base, "/ack"), concat!("ack", $suffix),
        Granted(Consume), deliveries::ack, "Settle deliveries; answers once that is durable")
        .takes(json::<SettleRequest>()).gives(json::<SettleAnswer>()),
    route!(POST concat!($base, "/nack"), concat!("nack", $suffix),
        Granted(Consume), deliveries::nack, "Fail deliveries, so that they are retried")
        .takes(json::<SettleRequest>()).gives(json::<SettleAnswer>()),
    route!(POST concat!($base, "/extend"), concat!("extend", $suffix),
        Granted(Consume), deliveries::extend, "Start the ack timeout of deliveries again")
        .takes(json::<SettleRequest>()).gives(json::<SettleAnswer>()),
    route!(POST concat!($base, "/release"), concat!("release", $suffix),
        Granted(Consume), deliveries::release, "Hand deliveries back, with no attempt counted")
        .takes(json::<SettleRequest>()).gives(json::<SettleAnswer>()),

    route!(GET concat!($base, "/dead-letters"), concat!("listDeadLetters", $suffix),
        Granted(Consume), dead_letters::list, "List dead letters")
        .query(&["subscriber", "event_id", "search", "reason", "order", "after", "max"])
        .gives(json::<DeadLetterPage>()),
    route!(GET concat!($base, "/dead-letters/reasons"), concat!("countDeadLetters", $suffix),
        Granted(Consume), dead_letters::reasons, "Count dead letters by reason")
        .query(&["subscriber", "search"]).gives(json::<DeadLetterReasons>()),
    route!(GET concat!($base, "/dead-letters", $topic, "/{partition}/{event_offset}"),
        concat!("getDeadLetter", $suffix), Granted(Consume), dead_letters::get, "Show one dead letter")
        .query(&["subscriber"]).gives(json::<DeadLetter>()),
    route!(DELETE concat!($base, "/dead-letters"), concat!("deleteDeadLetters", $suffix),
        Granted(Subscribe), dead_letters::purge, "Purge dead letters; without a body, all of them")
        .takes(json::<DeadLetterSelection>()).gives(json::<PurgeAnswer>()),
    route!(POST concat!($base, "/dead-letters/replay"), concat!("replayDeadLetters", $suffix),
        Granted(Subscribe), dead_letters::replay, "Deliver dead letters again, to this subscription alone")
        .takes(json::<DeadLetterSelection>()).gives(json::<ReplayAnswer>()),
    route!(POST concat!($base, "/dead-letters/purge"), concat!("purgeDeadLetters", $suffix),
        Granted(Subscribe), dead_letters::purge, "Purge dead letters")
        .takes(json::<DeadLetterSelection>()).gives(json::<PurgeAnswer>()),

    route!(POST concat!($base, "/replays"), concat!("startReplay", $suffix),
        Granted(Subscribe), replays::start, "Deliver a range of time again, without moving a cursor")
        .takes(json::<ReplayRequest>()).gives(json::<ReplayView>()),
    route!(GET concat!($base, "/replays"), concat!("listReplays", $suffix),
        Granted(Inspect), replays::list, "List replays and their progress")
        .gives(list::<ReplayView>("replays")),
    route!(GET concat!($base, "/replays/{replay}"), concat!("getReplay", $suffix),
        Granted(Inspect), replays::show, "Get a replay and its progress")
        .gives(json::<ReplayView>()),
    route!(DELETE concat!($base, "/replays/{replay}"), concat!("cancelReplay", $suffix),
        Granted(Subscribe), replays::cancel, "Cancel what is left of a replay")
        .gives(json::<ReplayView>()),
]}}

const OF_ONE_TOPIC: &[Route] = subscription_routes!("/v1/topics/{topic}/subscriptions/{subscription}", "", "");
const OF_MANY_TOPICS: &[Route] =
    subscription_routes!("/v1/subscriptions/{subscription}", "/{source_topic}", "OverTopics");

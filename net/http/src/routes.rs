//! The route table. Routing, `Allow`, the OpenAPI document and the tests all come from it.
//!
//! To add a route, add a row here, a handler under `resources/`, and its schemas under `openapi/`.

use weirline_core::Action::{Consume, Manage, Publish};

use crate::resources::{browse, cluster, node, publish, topics};
use crate::route::Access::{Admitted, Granted, Operator, Public};
use crate::route::Content::{Events, Json, Text};
use crate::route::Route;

macro_rules! route {
    ($method:ident $pattern:literal, $operation:literal, $access:expr, $handler:path, $summary:literal) => {
        Route::new((stringify!($method), $pattern), $operation, $access, |call| Box::pin($handler(call)), $summary)
    };
}

/// Every route of the HTTP API.
#[rustfmt::skip]
pub static ROUTES: &[Route] = &[
    route!(GET "/healthz", "health",
        Public, node::health, "Check that the process answers")
        .gives(Json("Status")),
    route!(GET "/readyz", "ready",
        Public, node::ready, "Check that the node can serve")
        .gives(Json("Status")),
    route!(GET "/openapi.json", "openapi",
        Public, node::openapi, "Get this document")
        .gives(Json("OpenApi")),
    route!(GET "/metrics", "metrics",
        Operator, node::metrics, "Get the node's metrics")
        .gives(Text(node::METRICS_TYPE)),

    route!(GET "/v1/cluster", "getCluster",
        Admitted, cluster::show, "Get the cluster's members and addresses")
        .gives(Json("Cluster")),
    route!(POST "/v1/cluster/nodes/{node}/drain", "drainNode",
        Operator, cluster::drain, "Start moving replicas off a node")
        .gives(Json("Cluster")),
    route!(POST "/v1/cluster/nodes/{node}/resume", "resumeNode",
        Operator, cluster::resume, "End a drain or a removal")
        .gives(Json("Cluster")),
    route!(DELETE "/v1/cluster/nodes/{node}", "removeNode",
        Operator, cluster::remove, "Start removing a node; it leaves the list once it holds nothing")
        .gives(Json("Cluster")),

    route!(GET "/v1/topics", "listTopics",
        Admitted, topics::list, "List topics")
        .gives(Json("TopicList")),
    route!(PUT "/v1/topics/{topic}", "putTopic",
        Granted(Manage), topics::put, "Create or update a topic")
        .takes(Json("TopicRequest")).gives(Json("Topic")),
    route!(GET "/v1/topics/{topic}", "getTopic",
        Granted(Consume), topics::show, "Get a topic and the state of its partitions")
        .gives(Json("Topic")),
    route!(DELETE "/v1/topics/{topic}", "deleteTopic",
        Granted(Manage), topics::delete, "Delete a topic with its events and subscriptions"),

    route!(POST "/v1/topics/{topic}/events", "publish",
        Granted(Publish), publish::publish, "Publish events; answers once they are durable")
        .takes(Events).gives(Json("PublishAnswer")),

    route!(GET "/v1/topics/{topic}/partitions/{partition}/events", "browse",
        Granted(Consume), browse::browse, "Read a partition without moving a cursor")
        .query(&["offset", "max"]).gives(Json("EventPage")),
];

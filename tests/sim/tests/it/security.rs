//! Tokens and quotas across cores and nodes, in virtual time.

use std::time::Duration;

use serde_json::{Value, json};
use weirline_broker::{AUDIT_TOPIC, Action, Broker, Code, Context, Credentials, Problem};
use weirline_record::{BatchBuilder, EventBuilder, Limits, Offset, PartitionId, ProducerId};
use weirline_sim::World;

use crate::support::event;

const CORES: [(u32, u16); 6] = [(1, 0), (1, 1), (2, 0), (2, 1), (3, 0), (3, 1)];

fn from_json<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

async fn admit(broker: &Broker, token: &str) -> Result<Context, Problem> {
    broker.access().admit_when_known(Credentials { token: Some(token), ..Credentials::default() }).await
}

/// Runs `client` on a core, as the holder of `token`.
fn as_holder<T: 'static>(
    world: &World,
    (node, core): (u32, u16),
    token: &str,
    client: impl AsyncFnOnce(Broker, Context) -> Result<T, Problem> + 'static,
) -> Result<T, Problem> {
    let token = token.to_owned();
    world.call(node, core, async move |broker, _| client(broker.clone(), admit(&broker, &token).await?).await)
}

fn put_tenant(world: &World, quotas: Value) {
    let request = from_json(json!({"quotas": quotas}));
    world.call(1, 0, async |broker, operator| broker.access().tenants().put(&operator, "acme", request).await).unwrap();
}

/// Its id and its text.
fn issue(world: &World, node: u32) -> (String, String) {
    let request = from_json(json!({"grants": [{"topics": "*", "actions": ["publish", "consume", "manage"]}]}));
    let made =
        world.call(node, 0, async |broker, operator| broker.access().tokens().issue(&operator, "acme", request).await);
    made.map(|made| (made.id, made.token.unwrap())).unwrap()
}

/// Three nodes of two cores, and the token of a tenant that has the topic `t`.
fn world_with(quotas: Value) -> (World, String) {
    let world = World::builder(1).nodes(3).cores(2).start();
    put_tenant(&world, quotas);
    let (_, token) = issue(&world, 1);
    let request = from_json(json!({"partitions": 1}));
    as_holder(&world, (1, 0), &token, async |broker, caller| broker.topics().put(&caller, "t", request).await).unwrap();
    (world, token)
}

/// The metadata leader, and another node.
fn leader_and_follower(world: &World) -> (u32, u32) {
    let status = world.call(1, 0, async |broker, operator| broker.cluster().status(&operator).await).unwrap();
    let leader = status.metadata_leader.unwrap().0;
    (leader, leader % 3 + 1)
}

#[test]
fn new_token_works_at_once_through_a_node_that_lags() {
    let (world, old) = world_with(json!({}));
    let (leader, follower) = leader_and_follower(&world);
    world.cluster().split(&[follower]);
    let (_, token) = issue(&world, leader);
    world.cluster().heal();
    as_holder(&world, (follower, 1), &token, async |_, _| Ok(())).unwrap();

    world.cluster().split(&[follower]);
    let (_, token) = issue(&world, leader);
    let unknown = as_holder(&world, (follower, 1), &token, async |_, _| Ok(())).unwrap_err();
    assert_eq!(unknown.code, Code::Unavailable, "a node that cannot tell must not call the token wrong");
    as_holder(&world, (follower, 1), &old, async |_, _| Ok(())).unwrap();
}

#[test]
fn revoked_token_is_refused_by_every_core_when_the_answer_comes() {
    let (world, _) = world_with(json!({}));
    let ((id, token), (leader, _)) = (issue(&world, 1), leader_and_follower(&world));
    let contexts = CORES.map(|core| as_holder(&world, core, &token, async |_, caller| Ok(caller)).unwrap());
    world
        .call(leader, 0, async move |broker, operator| broker.access().tokens().revoke(&operator, "acme", &id).await)
        .unwrap();
    let checks = CORES.into_iter().zip(contexts).map(|((node, core), caller)| {
        world.cluster().spawn_on(node, core, async move |broker, _| {
            broker.access().permit(&caller, weirline_broker::Rule::Admitted)
        })
    });
    for check in checks.collect::<Vec<_>>() {
        assert_eq!(world.finish(check).unwrap().unwrap_err().code, Code::Unauthenticated);
    }
}

#[test]
fn node_that_is_cut_off_admits_a_revoked_token_only_within_the_bound_and_recovers() {
    let (world, kept) = world_with(json!({}));
    let ((id, revoked), (leader, follower)) = (issue(&world, 1), leader_and_follower(&world));
    let admits = |token| as_holder(&world, (follower, 1), token, async |_, caller| Ok(caller));
    let caller = admits(&revoked).unwrap();
    let stream = world.spawn_on(follower, 1, async move |broker, _| broker.access().withdrawn(&caller).await);
    world.run_for(Duration::from_secs(100));
    let (caller, cut_at) = (admits(&revoked).unwrap(), world.now());
    world.cluster().split(&[follower]);
    world
        .call(leader, 0, async move |broker, operator| broker.access().tokens().revoke(&operator, "acme", &id).await)
        .unwrap();

    world.run_for(cut_at + Duration::from_secs(50) - world.now());
    admits(&kept).unwrap();
    world.run_for(cut_at + Duration::from_secs(60) - world.now());
    let refusal = world
        .call(follower, 1, async move |broker, _| broker.access().permit(&caller, weirline_broker::Rule::Admitted));
    for problem in [refusal.unwrap_err(), admits(&revoked).unwrap_err(), world.finish(stream).unwrap()] {
        assert!(problem.code == Code::Unavailable && problem.detail.contains("auth.max_stale_ms"), "{problem}");
    }

    world.cluster().heal();
    world.wait_until_ready();
    admits(&kept).unwrap();
    assert_eq!(admits(&revoked).unwrap_err().code, Code::Unauthenticated);
}

#[test]
fn crash_at_any_step_of_a_change_leaves_it_with_exactly_one_audit_record_or_unmade() {
    for nodes in [1, 3] {
        let world = World::builder(1).nodes(nodes).settings(|settings| settings.audit.enabled = Some(true)).start();
        let mut made_unanswered = 0;
        for round in 0.. {
            let name = format!("tenant-{round}");
            let asked = name.clone();
            let change = world.spawn_on(nodes, 0, async move |broker, operator| {
                broker.access().tenants().put(&operator, &asked, Default::default()).await
            });
            let last_step = world.steps() + round * u64::from(nodes * nodes);
            world.wait_for("the step", || world.steps() >= last_step);
            world.nodes().iter().for_each(|node| node.crash());
            let answered = world.finish(change).is_some();
            world.nodes().iter().for_each(|node| node.start());
            world.wait_until_ready();
            world.run_for(Duration::from_secs(4));

            let (made, records) = world.call(1, 0, async move |broker, operator| {
                let page = broker
                    .topics()
                    .browse(&operator, AUDIT_TOPIC, PartitionId(0), Offset(0), usize::MAX)
                    .await
                    .unwrap();
                let records = page.events.iter().filter(|(_, event)| event.view().text("subject") == Some(&name));
                (broker.access().tenants().get(&operator, &name).await.is_ok(), records.count())
            });
            assert_eq!(records, usize::from(made), "round {round} with {nodes} nodes");
            made_unanswered += u32::from(made && !answered);
            if answered {
                break;
            }
        }
        assert!(made_unanswered > 0);
    }
}

#[test]
fn change_of_a_subscription_is_refused_by_name_and_for_certain_while_the_audit_backlog_is_full() {
    let world = World::builder(1)
        .nodes(5)
        .settings(|settings| (settings.audit.enabled, settings.delivery.filter_bytes) = (Some(true), 1 << 20))
        .start();
    world.run_for(Duration::from_secs(30));
    let trail = world.call(1, 0, async |broker, operator| {
        broker.topics().put(&operator, "t", from_json(json!({"partitions": 1, "replicas": 5}))).await.unwrap();
        broker.topics().get(&operator, AUDIT_TOPIC).await.unwrap()
    });
    let holders = &trail.partition_states[0].replicas;
    holders[1..].iter().for_each(|node| world.node(node.0).crash());
    world.run_for(Duration::from_secs(10));
    let request = format!(r#"{{"filters": [{}]}}"#, " ".repeat(900_000));
    let refusal = (0..30).find_map(|_| {
        let request = serde_json::from_str(&request).unwrap();
        world
            .call(holders[0].0, 0, async |broker, operator| {
                broker.subscriptions().put(&operator, "t", "s", request).await
            })
            .err()
    });
    let problem = refusal.unwrap();
    assert!(problem.detail.contains("audit trail") && !problem.outcome_unknown(), "{problem}");
}

#[test]
fn flood_of_unknown_tokens_shares_its_questions_to_the_leader() {
    let (world, _) = world_with(json!({}));
    let (cluster, (_, follower)) = (world.cluster(), leader_and_follower(&world));
    let frames_in_two_seconds = || {
        let before = cluster.frames();
        world.run_for(Duration::from_secs(2));
        cluster.frames() - before
    };
    let idle = frames_in_two_seconds();
    let guess = |number: u64| {
        cluster.spawn_on(follower, 1, async move |broker, _| {
            broker.runtime().sleep(Duration::from_millis(number)).await;
            admit(&broker, &format!("wl_{number:016x}_00")).await.unwrap_err().code
        })
    };
    let guesses: Vec<_> = (0..1800).map(guess).collect();
    let flooded = frames_in_two_seconds();
    assert!(guesses.into_iter().all(|guess| world.finish(guess) == Some(Code::Unauthenticated)));
    assert!(flooded < idle + 300, "{flooded} frames under the flood, {idle} without");
}

/// What each of `cores` gets published in 10 s, trying flat out.
fn flood(world: &World, token: &str, cores: &[(u32, u16)]) -> Vec<u64> {
    let publisher = |&(node, core): &(u32, u16)| {
        let token = token.to_owned();
        world.cluster().spawn_on(node, core, async move |broker, _| {
            let (caller, runtime) = (admit(&broker, &token).await.unwrap(), broker.runtime());
            let (end, mut stored) = (runtime.now() + Duration::from_secs(10), 0);
            while runtime.now() < end {
                match broker.publisher().publish(&caller, "t", vec![event("e"); 10]).await {
                    Ok(_) => stored += 10,
                    Err(failure) => {
                        assert_eq!(failure.problem.code, Code::Quota);
                        runtime.sleep(failure.problem.retry_after().unwrap() + Duration::from_millis(1)).await;
                    }
                }
            }
            stored
        })
    };
    let publishers: Vec<_> = cores.iter().map(publisher).collect();
    publishers.into_iter().map(|publisher| world.finish(publisher).unwrap()).collect()
}

#[test]
fn rate_is_one_allowance_whether_one_core_uses_it_or_all() {
    let (world, token) = world_with(json!({"publish_events_per_s": 100}));
    let alone = flood(&world, &token, &[(2, 1)])[0];
    assert!((1050..=1120).contains(&alone), "{alone}");
    // This starts with the allowance used up, so that no core has a burst.
    let shares = flood(&world, &token, &CORES);
    assert!((900..=1150).contains(&shares.iter().sum::<u64>()), "{shares:?}");
    assert!(shares.iter().all(|&share| share > 0), "{shares:?}");
}

#[test]
fn request_that_a_quota_refuses_leaves_its_id_free() {
    let (world, token) = world_with(json!({"publish_events_per_s": 1}));
    let ask = |source| {
        let requests = world.node(1).services(0).unwrap().requests;
        let request = EventBuilder::new("1", source, "asked").build(&Limits::default()).unwrap();
        let asked = as_holder(&world, (1, 0), &token, async move |_, caller| {
            requests.send(&caller, "t", request, None).await.map(drop).map_err(|failure| failure.problem)
        });
        asked.map_err(|problem| problem.code)
    };
    as_holder(&world, (1, 0), &token, async |broker, caller| {
        broker.publisher().publish(&caller, "t", vec![event("e"); 10]).await.map_err(|failure| failure.problem)
    })
    .unwrap();
    assert_eq!(ask("/ann"), Err(Code::Quota));
    world.run_for(Duration::from_secs(15));
    assert_eq!(ask("/bob"), Ok(()));
}

#[test]
fn paced_producer_is_slowed_to_the_byte_rate_and_never_refused() {
    let world = World::builder(1).start();
    put_tenant(&world, json!({"publish_bytes_per_s": 1000}));
    let (_, token) = issue(&world, 1);
    let (bytes, took) = as_holder(&world, (1, 0), &token, async |broker, caller| {
        broker.topics().put(&caller, "t", from_json(json!({"partitions": 1}))).await?;
        let topic = broker.publisher().route(&caller, "t", Action::Publish).await?.id;
        let mut batch = BatchBuilder::new();
        batch.push(event("e").view());
        let (batch, started) = (batch.finish(ProducerId(0), 0).into_bytes(), broker.runtime().now());
        for _ in 0..100 {
            broker.access().quotas.pace(&caller).await;
            broker.publisher().publish_batch(&caller, topic, PartitionId(0), batch.clone()).await?;
        }
        Ok((batch.len() as f64 * 100.0, (broker.runtime().now() - started).as_secs_f64()))
    })
    .unwrap();
    assert!((bytes - 1000.0 * (took + 1.0)).abs() < 200.0, "{bytes} bytes in {took} s");
}

#[test]
fn producers_that_wait_for_one_allowance_do_not_all_pass_at_once() {
    let world = World::builder(1).start();
    put_tenant(&world, json!({"publish_events_per_s": 1}));
    let (_, token) = issue(&world, 1);
    let took = as_holder(&world, (1, 0), &token, async |broker, caller| {
        broker.topics().put(&caller, "t", from_json(json!({"partitions": 1}))).await?;
        let topic = broker.publisher().route(&caller, "t", Action::Publish).await?.id;
        let mut batch = BatchBuilder::new();
        (0..3).for_each(|_| batch.push(event("e").view()));
        let (batch, started) = (batch.finish(ProducerId(0), 0).into_bytes(), broker.runtime().now());
        let publish = async || {
            broker.access().quotas.pace(&caller).await;
            // The batch is being read.
            broker.runtime().sleep(Duration::from_micros(100)).await;
            broker.publisher().publish_batch(&caller, topic, PartitionId(0), batch.clone()).await
        };
        publish().await?;
        futures_util::future::try_join_all([(); 4].map(|()| publish())).await?;
        Ok(broker.runtime().now() - started)
    });
    assert_eq!(took.unwrap().as_secs(), 11, "each waits for the three events before it");
}

#[test]
fn connections_and_stored_bytes_are_counted_over_all_nodes() {
    let (world, token) = world_with(json!({"connections": 2}));
    let connect =
        |core| as_holder(&world, core, &token, async |broker, caller| broker.access().quotas.connect(&caller).await);
    let [_first, _second] = [(1, 1), (2, 0)].map(|core| connect(core).unwrap());
    world.run_for(Duration::from_secs(1));
    assert_eq!(connect((3, 1)).err().unwrap().code, Code::Quota);
    world.node(2).crash();
    world.run_for(Duration::from_secs(6));
    connect((3, 1)).unwrap();

    let publish = |core| {
        as_holder(&world, core, &token, async |broker, caller| {
            broker.publisher().publish(&caller, "t", vec![event("e"); 1000]).await.map_err(|failure| failure.problem)
        })
    };
    put_tenant(&world, json!({"stored_bytes": 25_000}));
    publish((1, 1)).unwrap();
    world.run_for(Duration::from_secs(2));
    for core in [(1, 0), (3, 1)] {
        assert!(publish(core).unwrap_err().detail.contains("quotas.stored_bytes"));
    }
    put_tenant(&world, json!({"stored_bytes": null}));
    publish((3, 1)).unwrap();
}

//! Turns, runs, cancellation, dead letters and expiry, with every node up.

use std::time::Duration;

use serde_json::json;
use weirline_agents::TaskError;
use weirline_broker::Code;
use weirline_broker::delivery::Settlement;
use weirline_sim::World;

use super::rig::{NACK, PUSH_TOPIC, Rig, TOPIC, WORKERS, parse, push};

#[test]
fn a_redelivered_task_finishes_once_with_the_artifacts_of_the_run_that_won() {
    let world = World::builder(1).nodes(3).cores(2).start();
    let rig = Rig::plain(&world, json!({"ack_timeout_ms": 1000}));
    for slow_one_wins in [false, true] {
        let id = rig.submit();
        let watches = [2, 3].map(|node| rig.at(node).watch(&id));
        let slow = rig.pull();
        rig.publish(vec![slow.status("WORKING"), slow.chunk("s1")]);
        let second = rig.pull();
        assert_eq!(second.range.attempt, 2);
        rig.publish(vec![second.chunk("r1")]);
        assert_eq!(rig.at(2).summary(&id), "WORKING r1");
        rig.publish(vec![slow.chunk("s2"), second.chunk("r2")]);
        let (winner, loser) = if slow_one_wins { (&slow, &second) } else { (&second, &slow) };
        rig.publish(vec![winner.status("COMPLETED"), loser.chunk("late"), loser.status("FAILED")]);
        rig.settle(&second, Settlement::Ack);

        for node in 1..=3 {
            assert_eq!(rig.at(node).summary(&id), if slow_one_wins { "COMPLETED s1 s2" } else { "COMPLETED r1 r2" });
        }
        let [one, other] = watches.map(|watch| world.finish(watch).unwrap().unwrap());
        assert_eq!((one.len(), &one), (6, &other));
        assert_eq!(one[5]["statusUpdate"]["status"]["state"], "TASK_STATE_COMPLETED");
    }
}

#[test]
fn a_question_that_is_redelivered_after_its_answer_cannot_undo_the_next_turn() {
    let world = World::builder(2).start();
    let rig = Rig::plain(&world, json!({}));
    let id = rig.submit();
    let first = rig.pull();
    rig.publish(vec![first.status("INPUT_REQUIRED")]);
    rig.try_send(Some(&id), None).unwrap();
    let answer = rig.pull();
    assert_eq!(answer.message.view().text("causationid"), Some(first.status("INPUT_REQUIRED").view().id()));
    rig.settle(&first, NACK);
    rig.publish(vec![answer.chunk("x"), rig.pull().status("INPUT_REQUIRED")]);
    assert_eq!(rig.summary(&id), "WORKING x");
    rig.publish(vec![answer.status("COMPLETED")]);
    assert_eq!(rig.try_send(Some(&id), None), Err(TaskError::Finished));
    assert_eq!(rig.cancel(&id), Err(TaskError::Finished));
    assert_eq!(rig.try_task(&id).unwrap()["history"].as_array().unwrap().len(), 2);
}

#[test]
fn a_cancel_and_a_completion_that_race_have_one_winner_and_the_client_is_told_which() {
    let world = World::builder(3).nodes(3).start();
    let rig = Rig::plain(&world, json!({}));
    let mut winners = Vec::new();
    for head_start in (0..120).step_by(8) {
        let (id, run) = (rig.submit(), rig.pull());
        let (canceled, agents) = (id.clone(), rig.at(2).agents(0));
        let cancel =
            world.spawn_on(2, 0, async move |_, context| agents.messages.cancel(&context, "a", &canceled, None).await);
        let until = world.steps() + head_start;
        world.wait_for("the head start", || world.steps() >= until);
        rig.publish(vec![run.status("COMPLETED")]);
        rig.settle(&run, Settlement::Ack);
        let expected = match world.finish(cancel).unwrap() {
            Ok(_) => "CANCELED",
            Err(TaskError::Finished) => "COMPLETED",
            Err(error) => panic!("{error}"),
        };
        assert_eq!(rig.at(3).summary(&id), expected);
        winners.push(expected);
    }
    assert!(winners.contains(&"CANCELED") && winners.contains(&"COMPLETED"), "{winners:?}");
}

#[test]
fn a_dead_letter_fails_its_task_even_if_purged_while_its_partition_is_down() {
    let world = World::builder(4).nodes(3).start();
    let rig = Rig::new(&world, json!({"partitions": 1, "replicas": 1}), json!({"max_attempts": 1}));
    let topic = rig.call(async |broker, context| broker.topics().get(&context, TOPIC).await).unwrap();
    let home = topic.partition_states[0].leader.unwrap().0;
    let rig = rig.at(home % 3 + 1);
    let (id, run) = (rig.submit(), rig.pull());
    rig.start_settle(&run, Settlement::Nack { delay_ms: None, reason: Some("out of ideas".to_owned()) });
    world.wait_for("the dead letter", || (1..=3).any(|node| !rig.at(node).owes_nothing()));
    world.node(home).crash();
    world.run_for(Duration::from_secs(10));
    let purged =
        rig.call(async |broker, context| broker.dead_letters().purge(&context, TOPIC, WORKERS, parse(json!({}))).await);
    assert_eq!(purged.unwrap().purged, 1);
    assert!(!rig.owes_nothing());
    world.restart(home);

    world.wait_for("the failure", || rig.owes_nothing());
    let status = &rig.try_task(&id).unwrap()["status"];
    assert_eq!(status["state"], "TASK_STATE_FAILED");
    assert!(status["message"]["parts"][0]["text"].as_str().unwrap().ends_with("out of ideas"), "{status}");
}

#[test]
fn a_report_that_cannot_be_read_fails_its_task_with_the_cause() {
    let world = World::builder(5).start();
    let rig = Rig::plain(&world, json!({}));
    let reports = [
        ("a2a.status", json!({"state": "done"}), "unknown variant `done`"),
        ("a2a.artifact", json!({"artifact": {"artifactId": "x", "parts": [{}]}}), "artifact.parts[0]"),
        ("a2a.stauts", json!({}), "its type must be"),
    ];
    for (event_type, data, cause) in reports {
        let (id, run) = (rig.submit(), rig.pull());
        rig.publish(vec![
            run.report("note", "audit.note", json!(1)),
            run.chunk("x"),
            run.report("bad", event_type, data),
        ]);
        assert_eq!(rig.summary(&id), "FAILED x");
        let message = &rig.try_task(&id).unwrap()["status"]["message"];
        assert!(message["parts"][0]["text"].as_str().unwrap().contains(cause), "{message}");
    }
}

#[test]
fn a_task_keeps_its_events_while_it_changes_and_then_expires_with_its_push_subscription() {
    let world = World::builder(6).start();
    let rig = Rig::new(&world, json!({"partitions": 1, "retention_ms": 4000}), json!({}));
    let (old, run) = (rig.submit(), rig.pull());
    rig.publish(vec![run.status("COMPLETED")]);
    rig.settle(&run, Settlement::Ack);
    let (id, run) = (rig.try_send(None, push()).unwrap(), rig.pull());
    rig.settle(&run, Settlement::Ack);
    let watch = rig.watch(&id);
    for second in 0..12 {
        let working = run.report(&second.to_string(), "a2a.status", json!({"state": "TASK_STATE_WORKING"}));
        rig.publish(vec![working]);
        world.run_for(Duration::from_secs(1));
    }
    assert_eq!(rig.try_task(&old), Err(TaskError::NoSuchTask));
    assert_eq!(rig.try_task(&id).unwrap()["history"][0]["parts"][0]["text"], "go");
    let pushing =
        || rig.call(async |broker, context| broker.subscriptions().list(&context, PUSH_TOPIC).await).unwrap().len();
    assert_eq!(pushing(), 1);

    assert_eq!(world.finish(watch).unwrap(), Err(TaskError::NoSuchTask));
    // The workers' cursor passes the reports only while somebody pulls.
    assert!(rig.try_pull(500).is_none());
    world.run_for(Duration::from_secs(3));
    assert_eq!((pushing(), rig.stored(TOPIC, &id).len()), (0, 0));
    rig.publish(vec![run.status("COMPLETED")]);
    assert_eq!(rig.try_task(&id), Err(TaskError::NoSuchTask));
}

#[test]
fn an_agent_that_is_made_again_shares_nothing_with_the_old_one() {
    let world = World::builder(7).cores(2).start();
    let rig = Rig::plain(&world, json!({}));
    let id = rig.submit();
    let watch = rig.watch(&id);
    rig.call_agents(async |agents, context| agents.registry.delete(&context, "a").await).unwrap();
    assert!(matches!(world.finish(watch).unwrap(), Err(TaskError::Problem(gone)) if gone.code == Code::NotFound));
    assert_eq!(rig.call(async |broker, context| broker.topics().list(&context).await).unwrap().len(), 0);

    let rig = Rig::new(&world, json!({}), json!({}));
    assert_eq!((rig.try_task(&id), rig.try_pull(0).is_none()), (Err(TaskError::NoSuchTask), true));
    assert_eq!(rig.summary(&rig.submit()), "SUBMITTED");
}

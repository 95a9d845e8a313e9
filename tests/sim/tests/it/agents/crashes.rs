//! The store follows the log exactly once, whenever its follower dies and however often its entries arrive.

use std::time::Duration;

use serde_json::{Value, json};
use weirline_agents::TaskId;
use weirline_broker::delivery::Settlement;
use weirline_sim::{Weather, World};

use super::rig::{NACK, PUSH_TOPIC, Rig, TOPIC, WORKERS, parse, push};

/// Crashes the node after so many task steps, and says whether `done` held by then.
fn crash_after(world: &World, steps: u64, done: impl Fn() -> bool) -> bool {
    let crash_at = world.steps() + steps;
    world.wait_for("the step of the crash", || world.steps() >= crash_at);
    let done = done();
    world.restart(1);
    done
}

fn is_finished(rig: Rig<'_>, id: &TaskId) -> bool {
    let broker = rig.world.node(rig.node).broker(0).unwrap();
    let state = broker.inspect().metadata();
    state.agents.iter().any(|(_, agent)| agent.tasks[id].state.is_terminal())
}

/// The state or the text in each of a task's notifications.
fn notifications(rig: Rig<'_>, id: &TaskId) -> String {
    let word = |update: Value| {
        let state =
            update["statusUpdate"]["status"]["state"].as_str().map(|state| state.trim_start_matches("TASK_STATE_"));
        state.or(update["artifactUpdate"]["artifact"]["parts"][0]["text"].as_str()).unwrap().to_owned()
    };
    let events = rig.stored(PUSH_TOPIC, id).into_iter();
    events.map(|event| word(serde_json::from_slice(event.view().data().bytes()).unwrap())).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_crash_at_each_step_of_following_applies_and_pushes_each_report_once() {
    let world = World::builder(11).start();
    let rig = Rig::plain(&world, json!({}));
    for steps in (0..).step_by(2) {
        let (id, run) = (rig.try_send(None, push()).unwrap(), rig.pull());
        rig.settle(&run, Settlement::Ack);
        let reports = vec![run.chunk("a"), run.chunk("b"), run.status("COMPLETED")];
        rig.start_publish(reports.clone());
        let done = crash_after(&world, steps, || is_finished(rig, &id) && rig.owes_nothing());
        rig.publish(reports);
        assert_eq!(rig.summary(&id), "COMPLETED a b", "after a crash at step {steps}");
        world.wait_for("the notifications", || rig.owes_nothing());
        assert_eq!(notifications(rig, &id), "SUBMITTED a b COMPLETED", "after a crash at step {steps}");
        if done {
            return assert!(steps > 10);
        }
    }
}

#[test]
fn a_crash_at_each_step_of_dead_lettering_fails_the_task_once_and_a_replay_does_not_revive_it() {
    let world = World::builder(12).start();
    let rig = Rig::plain(&world, json!({"max_attempts": 1}));
    for steps in (0..).step_by(3) {
        let (id, run) = (rig.submit(), rig.pull());
        rig.start_settle(&run, NACK);
        let done = crash_after(&world, steps, || is_finished(rig, &id) && rig.owes_nothing());
        rig.try_pull(100).inspect(|again| rig.settle(again, NACK));
        world.wait_for("the failure", || is_finished(rig, &id) && rig.owes_nothing());
        assert_eq!(rig.stored(TOPIC, &id).len(), 2, "after a crash at step {steps}");

        rig.call(async |broker, context| {
            broker.dead_letters().replay(&context, TOPIC, WORKERS, parse(json!({}))).await
        })
        .unwrap();
        let replayed = rig.pull();
        rig.publish(vec![replayed.status("COMPLETED")]);
        rig.settle(&replayed, Settlement::Ack);
        assert_eq!(rig.summary(&id), "FAILED");
        if done {
            return assert!(steps > 10);
        }
    }
}

#[test]
fn leader_changes_and_a_bad_network_neither_skip_nor_repeat_a_report() {
    for seed in 20..24 {
        let world = World::builder(seed).nodes(3).cores(2).start();
        let (rig, mut random) = (Rig::plain(&world, json!({})), world.random());
        let (id, run) = (rig.try_send(None, push()).unwrap(), rig.pull());
        rig.settle(&run, Settlement::Ack);
        let longest_delay = Duration::from_millis(300);
        world.set_weather(Weather {
            loss: 0.01,
            duplication: 0.2,
            reordering: 0.02,
            longest_delay,
            ..Weather::default()
        });

        let words: Vec<String> = (0..8).map(|number| number.to_string()).collect();
        for report in words.iter().map(|word| run.chunk(word)).chain([run.status("COMPLETED")]) {
            let victim = leader(rig).filter(|_| random.u8(..4) > 0).unwrap_or(random.u32(1..=3));
            let other = rig.at(victim % 3 + 1);
            other.start_publish(vec![report.clone()]);
            let strike_at = world.steps() + random.u64(..150);
            world.wait_for("the step of the fault", || world.steps() >= strike_at);
            match random.u8(..3) {
                0 => world.node(victim).crash(),
                1 => world.node(victim).pause(),
                _ => world.split(&[victim]),
            }
            while world.finish(other.start_publish(vec![report.clone()])) != Some(true) {}
            world.run_for(Duration::from_millis(random.u64(..2000)));
            world.heal();
            world.node(victim).resume();
            world.node(victim).start();
            world.wait_until_ready();
            // A torn write is settled only once every voter has answered, so the next victim must not go before that.
            let brokers = || (0..2).filter_map(|core| world.node(victim).broker(core));
            let groups = || brokers().flat_map(|broker| broker.inspect().groups());
            world.wait_for("the recovery", || groups().all(|(_, group)| !group.status().recovering));
        }

        world.set_weather(Weather::default());
        for rig in (1..=3).map(|node| rig.at(node)) {
            world.wait_for("the store", || is_finished(rig, &id) && rig.owes_nothing());
            assert_eq!(rig.summary(&id), format!("COMPLETED {}", words.join(" ")), "seed {seed}");
        }
        assert_eq!(notifications(rig, &id), format!("SUBMITTED {} COMPLETED", words.join(" ")), "seed {seed}");
    }
}

fn leader(rig: Rig<'_>) -> Option<u32> {
    let topic = rig.call(async |broker, context| broker.topics().get(&context, TOPIC).await);
    Some(topic.ok()?.partition_states[0].leader?.0)
}

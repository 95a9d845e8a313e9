//! A start or a join that is cut short, at each moment of its course.

use std::time::Duration;

use serde_json::json;
use weirline_sim::World;
use weirline_sim::world::Weather;
use weirline_store::sim::Faults;

use super::calls::*;

#[test]
fn node_whose_disk_fails_while_it_is_stopped_in_mid_start_goes_down() {
    for moment_ms in 0.. {
        let world = World::builder(1).start();
        put_topic(&world, 1, json!({"partitions": 2})).unwrap();
        publish(&world, 1, vec![event("a")]).unwrap();
        let node = world.node(1);
        node.crash();
        node.start();
        if world.run_until(Duration::from_millis(moment_ms), || node.is_ready()) {
            return assert!(moment_ms > 10, "the start was too quick to be interrupted");
        }
        node.disk().set_faults(Faults { failed_write: 1.0, ..Faults::default() });
        world.stop(1);
        node.disk().set_faults(Faults::default());
        world.restart(1);
        assert_eq!(stored_ids(&world, 1), ["a"]);
    }
}

#[test]
fn late_request_of_a_wiped_disk_does_not_displace_its_successor() {
    // The request to join follows one round trip, of up to 40 ms.
    for moment_ms in (10..=60).step_by(10) {
        let world = World::builder(2).nodes(3).start();
        put_topic(&world, 1, json!({"partitions": 1})).unwrap();
        publish(&world, 1, vec![event("a")]).unwrap();
        world.stop(3);
        world.set_weather(Weather { latency: Duration::from_millis(20), cuts_hold_frames: true, ..Weather::default() });
        let node = world.node(3);
        node.wipe();
        node.start();
        world.run_for(Duration::from_millis(moment_ms));
        world.cut(3, 2);
        world.run_for(Duration::from_millis(100));

        node.wipe();
        world.restart(3);
        world.stop(3);
        world.heal();
        world.run_for(Duration::from_secs(2));
        world.restart(3);
        eventually(&world, "the replicas to be copied", || health(&world, 3).healthy);
        assert_eq!(stored_ids(&world, 3), ["a"]);
    }
}

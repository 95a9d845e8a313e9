//! Two copies of one cluster, with one archive.

use weirline_broker::Site;

use super::*;

const COPIED: &str = "have been copied, moved or rolled back";

/// Starts a copy of each node's disk, as it is now. `has_same_inodes` stands for a copy of the whole device.
fn start_copy(original: &World, store: &SimStore, has_same_inodes: bool) -> World {
    let nodes = original.nodes();
    let copy = World::builder(99).nodes(nodes.len() as u32).archive(store).beside(original).build();
    for (node, source) in copy.nodes().iter().zip(nodes) {
        node.fit_copy_of(&source);
        node.configure(|settings| {
            let directory = settings.site.directory ^ u64::from(!has_same_inodes);
            settings.site = Site { directory, mount: settings.site.mount + 1_000 };
        });
        node.start();
    }
    copy.wait_until_ready();
    copy
}

fn delete_topic(world: &World) {
    world.call(1, 0, async |broker, context| broker.topics().delete(&context, "t").await).unwrap();
}

#[test]
fn copy_of_a_running_cluster_neither_writes_nor_deletes_and_says_why() {
    for (nodes, has_same_inodes) in [(1, false), (1, true), (3, false), (3, true)] {
        let (world, store) = tiered(1, nodes, json!({}));
        fill(&world, 1, 0..4, 20_000);
        await_leaving(&world, &[1], 4);
        let copy = start_copy(&world, &store, has_same_inodes);
        fill(&world, 1, 4..6, 20_000);
        fill(&copy, 1, 4..12, 20_000);
        await_cause(&copy, 1, COPIED);
        world.run_for(Duration::from_secs(15));
        assert_eq!((partition(&copy, 1).1.archive.end().0, browse(&copy, 1).unwrap()), (4, Vec::from_iter(0..12)));

        delete_topic(&copy);
        world.run_for(Duration::from_secs(15));
        await_leaving(&world, &[1], 6);
        await_tidy(&world, 1, &store);
        assert_eq!((browse(&world, 1).unwrap(), health(&world, 1).healthy), (Vec::from_iter(0..6), true));
    }
}

#[test]
fn copied_directory_leaves_the_archive_of_a_stopped_cluster_alone_until_the_claims_are_deleted() {
    let (world, store) = tiered(1, 1, json!({}));
    fill(&world, 1, 0..4, 20_000);
    await_leaving(&world, &[1], 4);
    world.node(1).crash();
    let (copy, before) = (start_copy(&world, &store, false), store.objects());
    delete_topic(&copy);
    await_cause(&copy, 1, COPIED);
    copy.run_for(Duration::from_secs(15));
    assert_eq!(store.objects(), before);

    before.keys().filter(|name| name.contains(".claims/")).for_each(|name| store.set_object(name, None));
    eventually(&copy, "the runs to go", || runs(&store).is_empty() && health(&copy, 1).healthy);
    world.node(1).start();
    world.wait_until_ready();
    await_cause(&world, 1, COPIED);
}

#[test]
fn copy_gains_nothing_by_a_new_node_or_by_a_time_with_an_empty_store() {
    for adds_node in [true, false] {
        let (world, store) = tiered(1, 1, json!({}));
        fill(&world, 1, 0..4, 20_000);
        await_leaving(&world, &[1], 4);
        world.node(1).crash();
        let (copy, before) = (start_copy(&world, &store, false), store.objects());
        if adds_node {
            copy.add_node().start();
        } else {
            copy.node(1).set_archive(Some(SimStore::new(2)));
            copy.restart(1);
            copy.run_for(Duration::from_secs(10));
            copy.node(1).set_archive(Some(store.clone()));
            copy.restart(1);
        }
        copy.wait_until_ready();
        delete_topic(&copy);
        copy.run_for(Duration::from_secs(20));
        assert_eq!(store.objects(), before);
    }
}

#[test]
fn node_whose_directory_has_moved_is_vouched_for_by_the_others() {
    let (world, store) = tiered(1, 3, json!({}));
    world.run_for(Duration::from_secs(3));
    for node in world.nodes() {
        node.crash();
        node.configure(|settings| settings.site.directory += 1);
        node.start();
        world.wait_until_ready();
        world.run_for(Duration::from_secs(3));
    }
    fill(&world, 1, 0..4, 20_000);
    await_leaving(&world, &[1, 2, 3], 4);
    delete_topic(&world);
    eventually(&world, "the runs to go", || runs(&store).is_empty() && health(&world, 1).healthy);
    assert!(store.objects().len() <= 3, "old claims are deleted");
}

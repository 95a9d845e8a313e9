//! A source that is no longer the one that was mirrored.

use weirline_archive::sim::SimStore;
use weirline_backup::{Restores, copier};
use weirline_sim::copier::Copier;

use super::*;
use crate::delivery::client::events;

/// The source has the events 0 to 9, and a backup of them. Its mirror has `mirrored` events. Then the source is lost, and
/// another cluster takes its name and its backup.
fn restored_source(mirrored: u32) -> [World; 3] {
    let ((east, west), store) = (sites(), SimStore::new(1));
    put_topic(&east, "t", json!({"partitions": 1})).unwrap();
    publish(&east, "t", events(0..10, "e")).unwrap();
    put_link(&west, EAST, "t");
    catch_up(&west);
    let copier = Copier::new(&east);
    let repository = copier.repository(&store);
    east.finish(east.spawn(async move { repository.add(&copier, false).await })).unwrap().unwrap();
    (10..mirrored).for_each(|id| drop(publish(&east, "t", events(id..id + 1, "e")).unwrap()));
    catch_up(&west);
    east.node(1).crash();

    let new = World::builder(1).beside(&east).start();
    let copier = Copier::new(&new);
    let repository = copier.repository(&store);
    let restore = async move { copier::restore(&copier, &repository, &repository.open(None).await?).await };
    new.finish(new.spawn(restore)).unwrap().unwrap();
    new.call(1, 0, async |broker, context| Restores::new(&broker).resume(&context).await.map(drop)).unwrap();
    publish(&new, "t", events(100..120, "e")).unwrap();
    new.wan().name(EAST, &new);
    [east, west, new]
}

#[test]
fn link_stops_and_says_why_after_a_restore_that_lost_mirrored_events() {
    let [_east, west, new] = restored_source(15);
    for _ in 0..2 {
        let problem = await_state(&west, LinkState::Diverged).problem.unwrap();
        assert!(problem.contains("restored from a backup") && problem.contains("offset 14"), "{problem}");
        assert_eq!(ids(&west, "t"), Vec::from_iter(0..15));
        put_link(&west, EAST, "t");
    }

    await_state(&west, LinkState::Diverged);
    west.call(1, 0, async |broker, context| broker.topics().delete(&context, "t").await).unwrap();
    catch_up(&west);
    assert_eq!(kept(&west, "t"), kept(&new, "t"));
}

#[test]
fn link_that_is_given_again_goes_on_after_a_restore_that_lost_none() {
    let [_east, west, new] = restored_source(10);
    await_state(&west, LinkState::Diverged);
    assert_eq!(ids(&west, "t").len(), 10);
    put_link(&west, EAST, "t");
    catch_up(&west);
    assert_eq!(kept(&west, "t"), kept(&new, "t"));
}

#[test]
fn topic_that_the_source_deletes_stays_and_one_made_anew_stops_only_its_mirror() {
    let (east, west) = sites();
    for topic in ["t", "tu"] {
        put_topic(&east, topic, json!({"partitions": 1})).unwrap();
        publish(&east, topic, events(0..3, "e")).unwrap();
    }
    put_link(&west, EAST, "t*");
    catch_up(&west);
    east.call(1, 0, async |broker, context| broker.topics().delete(&context, "t").await).unwrap();
    assert!(catch_up(&west).problem.unwrap().contains("has deleted it"));

    put_topic(&east, "t", json!({"partitions": 1})).unwrap();
    publish(&east, "t", events(10..20, "e")).unwrap();
    // The second time, the link has been given again.
    for id in 3..5 {
        let shown = await_state(&west, LinkState::Failing);
        assert_eq!((shown.problem.unwrap().contains("anew"), shown.lag_events), (true, None));
        publish(&east, "tu", events(id..id + 1, "e")).unwrap();
        west.run_for(SECOND * 5);
        assert_eq!((ids(&west, "t"), ids(&west, "tu")), (vec![0, 1, 2], Vec::from_iter(0..=id)));
        put_link(&west, EAST, "t*");
    }

    west.call(1, 0, async |broker, context| broker.topics().delete(&context, "t").await).unwrap();
    assert_eq!(catch_up(&west).problem, None);
    assert_eq!(kept(&west, "t"), kept(&east, "t"));
}

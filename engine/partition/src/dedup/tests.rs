use std::ops::Range;
use std::path::{Path, PathBuf};

use futures_util::FutureExt;
use weirline_record::{PartitionId, TopicId};
use weirline_replica::GroupId;
use weirline_store::BLOCK_BYTES;
use weirline_store::sim::SimDisk;

use super::filter::Filter;
use super::keeper::{ids_of, stretch_to_merge};
use super::window::RunPlan;
use super::*;

const GROUP: GroupId = GroupId { topic: TopicId(2), partition: PartitionId(0) };
const HOUR_MS: u64 = 3_600_000;

fn now<T>(future: impl Future<Output = T>) -> T {
    future.now_or_never().expect("a disk without latency answers at once")
}

fn key(number: u64) -> Key {
    Key { identity: identity_hash("/s", &number.to_string()), content: None }
}

fn keys(numbers: Range<u64>) -> Vec<Key> {
    numbers.map(key).collect()
}

fn open(disk: &SimDisk, memory_bytes: usize, log_end: u64) -> Window {
    let limits = WindowLimits { recent_ids: 10, memory_bytes, reserve_bytes: 0 };
    let window = Window::new(Windows::new(disk.handle(), limits), GROUP);
    now(disk.handle().create_directory(Path::new("/r"))).unwrap();
    now(window.load(Path::new("/r"), Offset(log_end))).unwrap();
    window
}

fn plan(offsets: Range<u64>) -> RunPlan {
    RunPlan {
        most_ids: u64::MAX,
        salt: offsets.start ^ offsets.end << 32,
        offsets,
        headroom_bytes: 0,
        keeps_filter: true,
    }
}

fn file(window: &Window, first: u64, keys: &[Key]) -> PathBuf {
    let ids: Vec<Seen> = keys.iter().zip(first..).map(|(key, offset)| key.stored(Offset(offset), 100)).collect();
    now(window.add_run(plan(first..first + ids.len() as u64), writer::in_memory(&ids, || async {}))).unwrap();
    window.runs.borrow().last().unwrap().path.clone()
}

fn found(window: &Window, keys: &[Key]) -> Vec<Option<u64>> {
    let mut lookup = Lookup::default();
    now(window.search(keys, &mut lookup)).unwrap();
    keys.iter().map(|&key| window.find(key, 0, &lookup).map(|offset| offset.0)).collect()
}

fn offsets(range: Range<u64>) -> Vec<Option<u64>> {
    range.map(Some).collect()
}

#[test]
fn filter_passes_all_that_it_holds_and_few_others() {
    let mut filter = Filter::for_ids(20_000);
    keys(0..20_000).iter().for_each(|key| filter.insert(key.identity));
    let passed = |numbers| keys(numbers).iter().filter(|key| filter.may_hold(key.identity)).count();
    assert_eq!(passed(0..20_000), 20_000);
    assert!(passed(20_000..120_000) < 200);
}

#[test]
fn merged_run_finds_every_id_in_about_one_read_with_or_without_memory() {
    let disk = SimDisk::new(1);
    let window = open(&disk, 1 << 20, 0);
    (0..3).for_each(|part| drop(file(&window, part * 2_000, &keys(part * 2_000..(part + 1) * 2_000))));
    let runs = window.runs.borrow().clone();
    now(window.add_run(plan(0..6_000), runs.iter().map(|run| ids_of(&window, run)).collect())).unwrap();
    // As after a crash before the merged runs were deleted.
    for (memory_bytes, reads) in [(1 << 20, 6_000..6_100), (0, 7_000..7_100)] {
        let window = open(&disk, memory_bytes, 6_000);
        now(window.prune(0));
        assert_eq!(found(&window, &keys(0..7_000)), [offsets(0..6_000), vec![None; 1_000]].concat());
        assert!(reads.contains(&window.windows.page_reads.get()), "{}", window.windows.page_reads.get());
        assert!(window.windows.filter_bytes.get() <= memory_bytes);
        assert_eq!(disk.files().len(), 1);
    }
}

#[test]
fn ids_that_crowd_into_one_page_are_all_found_in_few_reads() {
    for base in [0, u128::MAX / 2, u128::MAX - 20_000] {
        let crowd: Vec<Key> = (0..10_000).map(|n| Key { identity: base + 2 * n, content: None }).collect();
        let window = open(&SimDisk::new(1), 0, 0);
        file(&window, 0, &crowd);
        let sample: Vec<Key> = crowd.iter().copied().step_by(51).collect();
        assert!(found(&window, &sample).into_iter().eq((0..10_000).step_by(51).map(Some)));
        assert!(window.windows.page_reads.get() < 16 * sample.len() as u64);
        assert_eq!(found(&window, &[Key { identity: base + 9_999, content: None }]), [None]);
    }
}

#[test]
fn last_contents_of_one_identity_are_found_in_memory_and_across_pages() {
    let version = |n: u64| Key { identity: u128::from(n / 20), content: Some(n) };
    let versions: Vec<Key> = (0..400).map(version).collect();
    let (filed, recent) = (open(&SimDisk::new(1), 0, 0), open(&SimDisk::new(1), 0, 0));
    file(&filed, 0, &versions);
    recent.record(&versions, Offset(0), 100, HOUR_MS);
    let checkpoint = postcard::to_stdvec(&*recent.recent.borrow()).unwrap();
    recent.restore(postcard::from_bytes(&checkpoint).unwrap());
    for window in [filed, recent] {
        assert!(found(&window, &versions).into_iter().eq((0..400).map(|n| (n % 20 >= 4).then_some(n))));
        assert_eq!(found(&window, &[version(21).without_content()]), [Some(39)]);
    }
}

#[test]
fn damage_anywhere_in_a_file_gives_a_hole_and_no_wrong_answer() {
    for byte in (0..5 * BLOCK_BYTES as u64).step_by(401).chain([8, 12, 16, 24, 40]) {
        let disk = SimDisk::new(1);
        let path = file(&open(&disk, 0, 0), 0, &keys(0..240));
        assert!(disk.flip_bit(&path, byte, (byte % 8) as u8));
        let window = open(&disk, 1 << 20, 240);
        let answers = found(&window, &keys(0..480));
        assert!(answers.iter().zip(0..).all(|(answer, n)| answer.is_none_or(|offset| offset == n && n < 240)));
        assert_eq!(window.first_hole(0..240, &[]), Some(0..240), "byte {byte}");
    }
}

#[test]
fn file_of_another_partition_or_beyond_the_end_of_the_log_is_deleted() {
    let disk = SimDisk::new(1);
    let window = open(&disk, 0, 0);
    [0, 10].into_iter().for_each(|first| drop(file(&window, first, &keys(first..first + 10))));
    assert_eq!(found(&open(&disk, 0, 19), &keys(9..11)), [Some(9), None]);
    disk.crash();
    assert_eq!(found(&open(&disk, 0, 20), &keys(9..11)), [Some(9), None]);
    let other = Window::new(open(&disk, 0, 20).windows, GroupId { partition: PartitionId(1), ..GROUP });
    now(other.load(Path::new("/r"), Offset(20))).unwrap();
    assert_eq!((found(&other, &keys(9..10)), disk.files()), (vec![None], Vec::new()));
}

#[test]
fn ids_past_the_limit_of_memory_leave_a_hole_that_holds_the_log() {
    let window = open(&SimDisk::new(1), 0, 0);
    let record = |first: u64| window.record(&keys(first..first + 20), Offset(first), 100, HOUR_MS);
    [0, 20].into_iter().for_each(record);
    assert_eq!(window.obstacle(0, 0), Some(Obstacle::Backlog));
    [40, 60].into_iter().for_each(record);
    assert_eq!((window.recent.borrow().len(), window.hole(0)), (40, Some(40..80)));
    file(&window, 0, &keys(0..40));
    window.recent.borrow_mut().release_below(40);
    record(80);
    assert_eq!((window.hole(0), window.first_needed(Offset(0), 0)), (Some(40..80), Some(Offset(40))));
    assert_eq!((window.obstacle(0, 0), window.obstacle(100, 0)), (Some(Obstacle::Hole), None));
}

#[test]
fn identity_stored_again_after_the_window_outlives_its_first_entry() {
    let (window, lookup) = (open(&SimDisk::new(1), 0, 0), Lookup::default());
    window.record(&keys(7..8), Offset(0), 100, 100);
    assert_eq!((window.find(key(7), 99, &lookup), window.find(key(7), 100, &lookup)), (Some(Offset(0)), None));
    window.record(&keys(7..8), Offset(5), 200, 100);
    assert_eq!((window.find(key(7), 100, &lookup), window.recent.borrow().len()), (Some(Offset(5)), 1));
}

#[test]
fn ids_beyond_the_end_of_a_repaired_log_are_forgotten() {
    let window = open(&SimDisk::new(1), 0, 0);
    window.record(&keys(0..8), Offset(0), 100, HOUR_MS);
    window.end_at(Offset(5));
    assert_eq!((found(&window, &keys(4..6)), window.hole(0)), (vec![Some(4), None], None));
}

#[test]
fn runs_are_merged_only_when_they_adjoin_and_the_oldest_grows_enough() {
    let adjoining =
        |ids: &[u64]| ids.iter().zip(0..).map(|(&ids, at)| (at * 10..at * 10 + 10, ids)).collect::<Vec<_>>();
    assert_eq!(stretch_to_merge(&adjoining(&[5; 3])), None);
    assert_eq!(stretch_to_merge(&adjoining(&[20, 5, 5, 5, 5])), Some(1..5));
    assert_eq!(stretch_to_merge(&adjoining(&[3 << 20; 20])), None);
    let mut parted = adjoining(&[5; 7]);
    parted.remove(3);
    assert_eq!(stretch_to_merge(&parted), None);
}

use std::path::Path;
use std::rc::Rc;

use futures_util::FutureExt;
use weirline_record::{KeyDigest, Offset};
use weirline_store::sim::SimDisk;
use weirline_store::{Buffer, Disk};

use super::index::KeyIndex;
use super::merge::Merge;
use super::table::{Latest, PAGE_KEYS, Table, encode_page};

const DIRECTORY: &str = "/replica";

fn done<T>(work: impl Future<Output = T>) -> T {
    let mut work = Box::pin(work);
    std::iter::repeat_with(|| work.as_mut().now_or_never()).flatten().next().expect("it does not end")
}

fn key(digest: KeyDigest, offset: u64) -> Latest {
    Latest { digest, offset: Offset(offset), is_deletion: offset.is_multiple_of(7) }
}

fn digest(number: u64) -> KeyDigest {
    KeyDigest::of(number.to_string().as_bytes())
}

fn write(disk: &dyn Disk, offsets: std::ops::Range<u64>, mut keys: Vec<Latest>) -> Rc<Table> {
    keys.sort();
    let pages: Vec<_> = keys.chunks(PAGE_KEYS).zip(0..).map(|(keys, number)| encode_page(keys, 9, number)).collect();
    let name = Table::name(&(Offset(offsets.start)..Offset(offsets.end)), pages.len() as u64, 9);
    let path = Path::new(DIRECTORY).join(name);
    done(disk.create_directory(Path::new(DIRECTORY))).unwrap();
    let file = done(disk.create(&path)).unwrap();
    done(file.write(0, vec![Buffer::padded(&pages.concat()).freeze()])).unwrap();
    Rc::new(Table::at(&path).unwrap())
}

#[test]
fn table_finds_each_key_that_it_has_and_no_other_even_if_they_crowd_together() {
    let disk = SimDisk::new(1).handle();
    let spreads: [fn(u64) -> KeyDigest; 2] = [digest, |number| KeyDigest(number.into())];
    for (spread, start) in spreads.into_iter().zip(0..) {
        let table = write(&*disk, start..9_000, (0..3_000).map(|it| key(spread(2 * it), it)).collect());
        let mut sought: Vec<_> = (0..6_100).map(|number| (spread(number), number)).collect();
        sought.sort();
        let expected = |&(digest, number): &(KeyDigest, u64)| {
            (number.is_multiple_of(2) && number < 6_000).then(|| key(digest, number / 2))
        };
        for some in sought.chunks(256).chain(sought.chunks(1).step_by(97)) {
            let found = done(table.find(&*disk, &Vec::from_iter(some.iter().map(|it| it.0)))).unwrap();
            assert_eq!(found, Vec::from_iter(some.iter().map(expected)));
        }
    }
}

#[test]
fn merge_gives_each_key_once_with_its_highest_offset() {
    let disk = SimDisk::new(1).handle();
    let of = |numbers: std::ops::Range<u64>, base: u64| Vec::from_iter(numbers.map(|it| key(digest(it), base + it)));
    let tables =
        vec![write(&*disk, 0..10_000, of(0..6_000, 0)), write(&*disk, 10_000..20_000, of(2_000..7_000, 10_000))];
    let (mut recent, mut expected) = (of(5_000..5_500, 20_000), of(0..2_000, 0));
    expected.extend([of(2_000..5_000, 10_000), recent.clone(), of(5_500..7_000, 10_000)].concat());
    recent.sort();
    expected.sort();
    let mut merge = Merge::new(tables, recent);
    let taken = std::iter::repeat_with(|| done(merge.take(&*disk)).unwrap()).take_while(|keys| !keys.is_empty());
    assert_eq!(taken.flatten().collect::<Vec<_>>(), expected);
}

#[test]
fn table_that_is_changed_or_cut_short_is_noticed() {
    let sim = SimDisk::new(1);
    let (disk, keys) = (sim.handle(), Vec::from_iter((0..1_000).map(|it| key(digest(it), it))));
    let (flipped, cut) = (write(&*disk, 0..1_000, keys.clone()), write(&*disk, 0..1_001, keys));
    assert!(sim.flip_bit(&flipped.path, 9_000, 3));
    done(done(disk.open(&cut.path)).unwrap().truncate((cut.pages - 1) * 4_096)).unwrap();
    for table in [flipped, cut] {
        assert!(done(Merge::new(vec![table.clone()], Vec::new()).take(&*disk)).is_err());
        assert!(table.is_damaged.get());
    }
}

#[test]
fn index_keeps_only_the_tables_that_follow_one_another_within_the_log() {
    let sim = SimDisk::new(1);
    let disk = sim.handle();
    for offsets in [0..10, 10..20, 0..20, 20..30, 30..50, 60..70, 0..0] {
        write(&*disk, offsets.clone(), vec![key(digest(1), offsets.end)]);
    }
    let index = KeyIndex::default();
    done(index.load(&*disk, Path::new(DIRECTORY), Offset(40))).unwrap();
    assert_eq!((index.end(), sim.files().len()), (Offset(30), 2));
    assert_eq!(done(index.find(&*disk, &[digest(1)])).unwrap(), [Some(key(digest(1), 30))]);
}

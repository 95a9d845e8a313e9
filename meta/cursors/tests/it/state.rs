//! A cursor group's state, one command at a time.

use std::ops::Range;

use weirline_cursors::*;
use weirline_record::{Epoch, Offset, PartitionId, SubscriberId, SubscriptionId};

const SUBSCRIPTION: SubscriptionId = SubscriptionId(1);
const KEY: SubscriberKey = SubscriberKey { subscription: SUBSCRIPTION, subscriber: SubscriberId(2) };
const ID: CursorId = CursorId { key: KEY, partition: PartitionId(0) };

fn tenure(epoch: u64, revision: u64, offset: u64) -> Tenure {
    Tenure { epoch: Epoch(epoch), origin: Origin { revision, offset: Offset(offset), not_before_ms: 0 } }
}

/// One cursor, in epoch 1.
fn state() -> State {
    let mut state = State::default();
    state.apply(Command::Advance(vec![(ID, tenure(1, 1, 0))]));
    state
}

fn settling(epoch: u64, settled: Range<u64>) -> CursorWrite {
    CursorWrite { settled: Vec::from([settled]), ..CursorWrite::new(ID, Epoch(epoch), Lane::Log) }
}

fn write(state: &mut State, write: CursorWrite) -> bool {
    state.apply(Command::Write(vec![write])) != Outcome::Written(vec![None])
}

fn letter(
    state: &mut State,
    (epoch, lane): (u64, Lane),
    positions: impl IntoIterator<Item = (u64, u64)>,
    at: u64,
) -> Outcome {
    let positions = positions.into_iter().map(|(start, end)| start..end).collect();
    state.apply(Command::DeadLetter(DeadLettering {
        cursor: ID,
        epoch: Epoch(epoch),
        lane,
        positions,
        stored_at: Offset(at),
    }))
}

fn take(state: &mut State, number: u64, offsets: Option<&[u64]>, replay: bool) -> Outcome {
    let selection =
        Selection { offsets: offsets.map(|it| it.iter().copied().map(Offset).collect()), ..Selection::default() };
    state.apply(Command::TakeLetters(LetterStep {
        subscription: SUBSCRIPTION,
        number,
        selection,
        records: None,
        replay,
    }))
}

fn cursor(state: &State) -> &Cursor {
    state.cursor(ID).unwrap()
}

/// Each letter's offset, and that of its record.
fn letters(state: &State) -> Vec<(u64, u64)> {
    cursor(state).letters.runs(0..u64::MAX).flat_map(|(run, first)| run.zip(first.0..)).collect()
}

#[test]
fn racing_cursor_writes_of_11_and_20_leave_20() {
    for order in [[11, 20], [20, 11]] {
        let mut state = state();
        order.into_iter().for_each(|floor| assert!(write(&mut state, settling(1, 0..floor))));
        assert_eq!(cursor(&state).floor(), Offset(20));
    }
}

#[test]
fn a_late_or_repeated_write_undoes_no_attempt_and_counts_nothing_twice() {
    let mut state = state();
    for attempts in [3, 2] {
        let failed = vec![Attempts { range: 0..9, failure: Failure { attempts, ..Failure::default() } }];
        assert!(write(&mut state, CursorWrite { failed, expired: 1, succeeded: true, ..settling(1, 0..4) }));
    }
    let failures: Vec<_> = cursor(&state).failures().map(|(range, failure)| (range, failure.attempts)).collect();
    assert_eq!(failures, [(4..9, 3)]);
    assert_eq!((state.subscriptions[&SUBSCRIPTION].tally.expired, cursor(&state).record.successes), (1, 1));
}

#[test]
fn a_new_epoch_rejects_the_old_ones_writes_and_is_never_undone() {
    let mut state = state();
    assert!(!write(&mut state, settling(2, 0..5)), "its holder has not opened it");
    [2, 1].into_iter().for_each(|epoch| drop(state.apply(Command::Advance(vec![(ID, tenure(epoch, 1, 0))]))));
    assert!(!write(&mut state, settling(1, 0..5)));
    assert_eq!(letter(&mut state, (1, Lane::Log), [(0, 1)], 0), Outcome::Refused(Refusal::OldEpoch));
    assert_eq!(cursor(&state).floor(), Offset(0));
    assert!(write(&mut state, settling(2, 0..5)));
}

#[test]
fn a_seek_takes_effect_once_and_readers_see_it_before_the_group_has_taken_it_up() {
    let mut state = state();
    write(&mut state, settling(1, 0..9));
    letter(&mut state, (1, Lane::Log), [(9, 10)], 0);
    assert_eq!(state.cursor_under(ID, tenure(2, 1, 0)).floor(), Offset(10));
    assert_eq!(state.cursor_under(ID, tenure(2, 5, 3)).floor(), Offset(3));
    state.apply(Command::Advance(vec![(ID, tenure(2, 5, 3))]));
    write(&mut state, settling(2, 3..6));
    [2, 3].into_iter().for_each(|epoch| drop(state.apply(Command::Advance(vec![(ID, tenure(epoch, 5, 3))]))));
    assert_eq!((cursor(&state).floor(), letters(&state)), (Offset(6), vec![(9, 0)]));
}

#[test]
fn a_dead_letter_is_recorded_once_and_never_where_its_log_was_released() {
    let mut state = state();
    let release = |state: &mut State, below| state.apply(Command::ReleaseLetters(SUBSCRIPTION, Offset(below)));
    assert_eq!(release(&mut state, 5), Outcome::Released(Offset(5)));
    assert_eq!(letter(&mut state, (1, Lane::Log), [(0, 1)], 4), Outcome::Refused(Refusal::Released));
    assert_eq!(cursor(&state).floor(), Offset(0));
    let recorded = [6, 7].map(|at| letter(&mut state, (1, Lane::Log), [(0, 1)], at));
    assert_eq!((recorded, letters(&state)), ([Outcome::Count(1), Outcome::Count(0)], vec![(0, 6)]));
    take(&mut state, 1, None, true);
    assert_eq!(release(&mut state, 9), Outcome::Released(Offset(6)), "a replay still needs its record");
    write(&mut state, CursorWrite { lane: Lane::Replay, ..settling(1, 1..2) });
    assert_eq!(release(&mut state, 9), Outcome::Released(Offset(9)));
}

#[test]
fn each_letter_keeps_its_record_past_acked_neighbours_a_replay_and_a_late_ack() {
    let mut state = state();
    write(&mut state, settling(1, 11..12));
    assert_eq!(letter(&mut state, (1, Lane::Log), [(10, 13), (20, 22)], 100), Outcome::Count(4));
    assert_eq!(letters(&state), [(10, 100), (12, 102), (20, 103), (21, 104)]);
    assert_eq!(take(&mut state, 1, Some(&[21, 12, 12, 11]), true), Outcome::Count(2));
    assert_eq!(letter(&mut state, (1, Lane::Replay), [(2, 3)], 200), Outcome::Count(1));
    write(&mut state, CursorWrite { acked_late: Vec::from([Range { start: 10, end: 11 }]), ..settling(1, 10..11) });
    assert_eq!(letters(&state), [(20, 103), (21, 200)]);
    let replays: Vec<_> = cursor(&state).letters.replays(0..u64::MAX).collect();
    assert_eq!(replays, [(1..2, Replay { offset: Offset(12), stored_at: Offset(102) })]);
}

#[test]
fn a_repeated_purge_spares_later_letters_and_gives_its_first_count() {
    let mut state = state();
    letter(&mut state, (1, Lane::Log), [(0, 3)], 0);
    take(&mut state, 1, None, false);
    letter(&mut state, (1, Lane::Log), [(3, 4)], 3);
    assert_eq!((take(&mut state, 1, None, false), letters(&state)), (Outcome::Count(3), vec![(3, 3)]));
}

#[test]
fn ten_million_letters_in_a_row_and_their_replay_take_under_a_hundred_bytes() {
    let mut state = state();
    (0..10_000).for_each(|at| drop(letter(&mut state, (1, Lane::Log), [(at * 1_000, at * 1_000 + 1_000)], at * 1_000)));
    assert!(state.encode().len() < 100 && cursor(&state).letters.count() == 10_000_000);
    assert_eq!(take(&mut state, 1, None, true), Outcome::Count(10_000_000));
    assert!(state.encode().len() < 100);
}

#[test]
fn a_cursor_full_of_dead_letters_settles_no_more_until_some_are_purged() {
    let (mut state, full) = (state(), LETTER_RUNS_PER_CURSOR as u64);
    letter(&mut state, (1, Lane::Log), (0..full).map(|at| (at * 2, at * 2 + 1)), 0);
    assert_eq!(letter(&mut state, (1, Lane::Log), [(1, 2)], full), Outcome::Refused(Refusal::TooManyDeadLetters));
    take(&mut state, 1, Some(&[4]), false);
    assert_eq!(letter(&mut state, (1, Lane::Log), [(1, 2)], full), Outcome::Count(1));
}

#[test]
fn suspects_count_as_given_up_until_any_cursor_of_the_subscriber_succeeds() {
    let mut state = state();
    (0..2).for_each(|_| assert!(write(&mut state, CursorWrite { given_up: 1, successes: 7, ..settling(1, 0..0) })));
    let beside =
        |successes| Record::sum([cursor(&state).record, Record { successes, ..Record::default() }].into_iter());
    assert_eq!([beside(7), beside(8)], [(7, 2), (8, 0)]);
}

#[test]
fn its_parts_seed_an_equal_state_and_a_late_seed_undoes_nothing() {
    let mut state = state();
    let ids = (0..40_000).map(|partition| CursorId { partition: PartitionId(partition), ..ID });
    state.apply(Command::Advance(ids.map(|id| (id, tenure(1, 1, 0))).collect()));
    write(&mut state, CursorWrite { expired: 2, ..settling(1, 0..4) });
    let (parts, mut seeded) = (state.clone().into_parts(), State::default());
    assert!(parts.len() > 1);
    parts.iter().for_each(|part| drop(seeded.apply(Command::Seed(part.clone()))));
    assert!(seeded == state);
    write(&mut seeded, settling(1, 0..9));
    seeded.apply(Command::Seed(parts[0].clone()));
    assert_eq!(cursor(&seeded).floor(), Offset(9));
    seeded.apply(Command::Forget { subscriptions: Vec::new(), subscribers: vec![KEY] });
    assert_eq!((seeded.cursors().count(), seeded.subscriptions[&SUBSCRIPTION].tally.expired), (0, 2));
}

#[test]
fn a_newer_format_is_refused() {
    let mut bytes = state().encode().to_vec();
    assert_eq!(State::decode(&bytes), Ok(state()));
    bytes[0] += 1;
    assert_eq!(State::decode(&bytes), Err(DecodeError::Newer(3)));
}

#[test]
fn reasons_are_kept_up_to_a_limit_and_only_for_their_own_attempt() {
    let (mut reasons, limit) = (weirline_cursors::Reasons::default(), weirline_cursors::REASONS_PER_LANE as u64);
    (0..=limit).for_each(|at| reasons.note(at..at + 1, 1, &at.to_string().into()));
    reasons.note(0..1, 2, &"again".into());
    let kept = [(0, 1), (0, 2), (1, 1), (limit, 1)].map(|(at, attempts)| reasons.of(at, attempts).map(|it| &**it));
    assert_eq!(kept, [None, Some("again"), Some("1"), None]);
}

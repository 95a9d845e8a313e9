//! What a track does with a page that it asked for: keeps its events at hand, or takes parked ones back from it.

use std::collections::BTreeMap;

use weirline_cursors::Mark;
use weirline_filter::EvaluationError;
use weirline_record::KeyHash;

use super::supply::Source;
use super::track::Track;
use super::window::{Page, Window};
use super::{Policy, Read};

pub(super) fn take_page(track: &mut Track, read: &Read, page: Page, policy: &Policy, backlog_limit: usize) {
    let Read { source, from, .. } = *read;
    track.note_page(from, &page);
    (track.supply[source].reading, track.supply[source].is_late) = (false, false);
    if source == Source::Parked {
        unpark(track, &page, policy, backlog_limit);
    } else if source != Source::Fresh {
        track.supply[source].window = Window::default();
        track.supply[source].window.extend(page.pieces, from);
    } else if from <= track.read_ahead_from() {
        // Otherwise the window was dropped meanwhile, and this page no longer follows on from it.
        track.supply[source].window.extend(page.pieces, track.settled.first_absent(track.next));
    }
}

/// Moves parked events of `page` to their queues, for every key that has room and none parked before them.
fn unpark(track: &mut Track, page: &Page, policy: &Policy, backlog_limit: usize) {
    track.move_to(track.next);
    let firsts = [page.pieces.first().map(|piece| piece.position), page.holes.first().map(|hole| hole.start)];
    let Some(start) = firsts.into_iter().flatten().min() else { return };
    let (mut holes, next) = (page.holes.iter().peekable(), track.next);
    let mut past_hole =
        |end: u64| holes.next_if(|hole| hole.start == end).map_or(end, |hole| hole.end.min(next).max(end));
    // For each key that was met, the first event that it had no room for.
    let (mut end, mut met) = (past_hole(start), BTreeMap::new());
    for piece in &page.pieces {
        if piece.position != end {
            break;
        }
        end = piece.end().min(track.next).max(end);
        let is_too_early = piece.stored_ms.is_some_and(|stored_ms| stored_ms < track.not_before_ms);
        for (event, position) in piece.events.iter().zip(piece.position..end) {
            let is_next = |key: &_| track.parking.start_of(*key).is_some_and(|it| (start..=position).contains(&it));
            let Some(key) = event.partition_key().map(KeyHash::of).filter(is_next) else { continue };
            let refused = met.entry(key).or_insert(None);
            if refused.is_some() || !track.keys.has_room(key, backlog_limit) {
                refused.get_or_insert(position);
            } else if !is_too_early {
                track.parking.unpark(key);
                if policy.matches(event).unwrap_or_else(|error| note_filter_error(track, &error)) {
                    track.keys.push(position, key);
                    track.parking.reopen(position);
                }
            }
        }
        end = past_hole(end);
    }
    for key in track.parking.end_turn(start..end) {
        met.entry(key).or_insert(None);
    }
    for (key, refused) in met {
        let judged = track.parking.start_of(key).unwrap_or(end)..refused.unwrap_or(end);
        track.unwritten.marks.mark_key(key, judged, Mark::Judged(policy.editions));
        track.unwritten.dropped += track.parking.advance(key, refused.unwrap_or(end));
        track.parking.set_hungry(key, track.keys.is_low(key, backlog_limit));
    }
    track.unwritten.urgent |= track.parking.has_unwritten();
}

/// Returns the verdict that an error stands for.
fn note_filter_error(track: &mut Track, error: &EvaluationError) -> bool {
    track.unwritten.filter_errors.count += 1;
    track.unwritten.filter_errors.last = Some(error.to_string().into());
    false
}

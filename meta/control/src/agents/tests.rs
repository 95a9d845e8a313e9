use weirline_record::{Offset, PartitionId};

use super::*;

const ONLY: PartitionId = PartitionId(0);
const DONE: Mark = Mark::Status(TaskState::Completed);
const ASKED: Mark = Mark::Status(TaskState::InputRequired);

struct Store(Agent);

impl Store {
    /// With the task `t`, whose turn is `m1`.
    fn new() -> Store {
        let mut store = Store(Agent::new([Offset(0)].into_iter()));
        assert!(store.submit("t"));
        store
    }

    /// Applies the next event at a time equal to its offset, and says whether it counted.
    fn step(&mut self, task: &str, bytes: u32, change: Change) -> bool {
        let (offset, ignored) = (self.0.ledgers[0].followed, self.0.ignored);
        let steps = vec![Step { offset, bytes, task: task.into(), change }];
        self.0.follow((ONLY, offset, offset + 1), offset.0, steps, &mut Vec::new());
        self.0.ignored == ignored
    }

    fn submit(&mut self, task: &str) -> bool {
        self.step(task, 1, Change::Submit { context: "c".into(), turn: "m1".into(), principal: None })
    }

    fn apply(&mut self, change: Change) -> bool {
        self.step("t", 1, change)
    }

    fn task(&self) -> &Task {
        &self.0.tasks[&"t".into()]
    }
}

fn report(turn: &str, run: u64, mark: Mark) -> Change {
    Change::Report { turn: turn.into(), run: RunId(run), mark }
}

#[test]
fn nothing_changes_a_task_in_a_terminal_state() {
    for state in [TaskState::Completed, TaskState::Failed, TaskState::Canceled, TaskState::Rejected] {
        let mut store = Store::new();
        assert!(store.apply(report("m1", 1, Mark::Status(state))));
        let before = store.task().clone();
        let reports = [DONE, ASKED, Mark::Artifact, Mark::Invalid].map(|mark| report("m1", 1, mark));
        let others = [Change::Cancel, Change::Continue { turn: "m2".into() }, Change::Abandon { turn: "m1".into() }];
        for change in reports.into_iter().chain(others) {
            assert!(!store.apply(change));
        }
        assert!(!store.submit("t"));
        assert_eq!(*store.task(), before);
    }
}

#[test]
fn a_stretch_of_the_log_is_applied_only_from_the_position_of_the_store() {
    let mut store = Store::new();
    let step = |at| Step { offset: Offset(at), bytes: 1, task: "t".into(), change: report("m1", 1, Mark::Artifact) };
    for (from, to) in [(1, 2), (1, 2), (1, 3), (4, 5)] {
        store.0.follow((ONLY, Offset(from), Offset(to)), 0, (from..to).map(step).collect(), &mut Vec::new());
    }
    assert_eq!((store.task().positions.len(), store.0.ledgers[0].followed), (2, Offset(2)));
}

#[test]
fn only_the_latest_turn_counts_and_only_the_run_that_asked_may_go_on() {
    let mut store = Store::new();
    assert!(store.apply(report("m1", 1, Mark::Artifact)) && store.apply(report("m1", 2, Mark::Artifact)));
    assert!(store.apply(report("m1", 1, ASKED)));
    assert!(!store.apply(report("m1", 2, DONE)) && !store.apply(Change::Abandon { turn: "m1".into() }));
    assert!(store.apply(report("m1", 1, Mark::Status(TaskState::Working))));

    assert!(store.apply(Change::Continue { turn: "m2".into() }));
    assert!(!store.apply(report("m1", 1, DONE)) && !store.apply(Change::Abandon { turn: "m1".into() }));
    assert!(store.apply(Change::Abandon { turn: "m2".into() }));
    assert_eq!(store.task().state, TaskState::Failed);
}

#[test]
fn a_task_that_outgrows_its_limits_fails() {
    for (events, bytes) in [(POSITIONS_PER_TASK - 1, 1), (1, BYTES_PER_TASK as u32 - 1)] {
        let mut store = Store::new();
        (0..events).for_each(|_| assert!(store.step("t", bytes, report("m1", 1, Mark::Artifact))));
        assert_eq!(store.task().state, TaskState::Submitted);
        store.apply(report("m1", 1, Mark::Artifact));
        assert_eq!(
            (store.task().state, store.task().positions.last().unwrap().mark),
            (TaskState::Failed, Mark::Overflow)
        );
    }
}

#[test]
fn a_full_agent_gives_up_finished_tasks_and_never_unfinished_ones() {
    let mut store = Store::new();
    (1..TASKS_PER_AGENT).for_each(|number| assert!(store.submit(&number.to_string())));
    assert!(!store.submit("late"));
    assert!(store.step("7", 1, Change::Cancel) && store.submit("late"));
    assert!(!store.0.tasks.contains_key(&"7".into()) && store.0.tasks.len() == TASKS_PER_AGENT);
}

#[test]
fn tasks_expire_by_their_last_status_or_with_their_events_and_hold_the_log_until_then() {
    let mut store = Store::new();
    assert!(store.submit("u") && store.submit("v") && store.apply(Change::Cancel));
    let mut expire = |before_ms, floor| {
        store.0.expire(before_ms, [Offset(floor)].into_iter(), &mut Vec::new());
        (store.0.tasks.keys().map(TaskId::to_string).collect::<String>(), store.0.ledgers[0].first_needed().0)
    };
    assert_eq!(expire(2, 0), ("tv".to_owned(), 0));
    assert_eq!(expire(0, 1), ("v".to_owned(), 2));
    assert_eq!(expire(3, 1), (String::new(), 4));
}

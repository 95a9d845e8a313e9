use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::*;

const MIB: usize = 1 << 20;

type Asking = LocalBoxFuture<'static, Reservation>;

fn ask(budget: &Budget, tenant: u64, bytes: usize) -> Asking {
    let mut reservation = budget.open(Some(tenant));
    async move {
        reservation.reserve(bytes).await;
        reservation
    }
    .boxed_local()
}

#[track_caller]
fn held(budget: &Budget, tenant: u64, bytes: usize) -> Reservation {
    ask(budget, tenant, bytes).now_or_never().expect("it should fit")
}

#[track_caller]
fn waiting(budget: &Budget, tenant: u64, bytes: usize) -> Asking {
    let mut asking = ask(budget, tenant, bytes);
    assert!((&mut asking).now_or_never().is_none(), "it should wait");
    asking
}

/// All that the tenant can get, a byte at a time.
fn hoard(budget: &Budget, tenant: u64) -> Vec<Reservation> {
    std::iter::from_fn(|| ask(budget, tenant, 1).now_or_never()).collect()
}

#[test]
fn small_request_waits_behind_its_tenants_large_one() {
    let budget = Budget::new(10);
    let first = held(&budget, 1, 6);
    let (large, small) = (waiting(&budget, 1, 8), waiting(&budget, 1, 1));
    drop(first);
    let served = (large.now_or_never().unwrap(), small.now_or_never().unwrap());
    assert_eq!(budget.used_bytes(), 9);
    drop(served);
    assert_eq!(budget.used_bytes(), 0);
}

#[test]
fn waiter_that_gives_up_lets_the_next_through_and_keeps_nothing() {
    let budget = Budget::new(10);
    let _first = held(&budget, 1, 6);
    let (large, small) = (waiting(&budget, 1, 8), waiting(&budget, 1, 1));
    drop(large);
    assert_eq!((budget.used_bytes(), budget.waiters()), (7, 0));
    drop(small);
    assert_eq!(budget.used_bytes(), 6);
}

#[test]
fn request_larger_than_the_budget_takes_all_of_it_and_shuts_no_other_tenant_out() {
    let budget = Budget::new(10);
    let _all = held(&budget, 1, 99);
    assert_eq!(budget.used_bytes(), 10);
    held(&budget, 2, 99);
}

#[test]
fn tenant_alone_gets_all_and_each_that_hoards_leaves_room_for_the_next() {
    let budget = Budget::new(540);
    let hoards = [1, 2, 3, 4].map(|tenant| hoard(&budget, tenant));
    assert_eq!(hoards.each_ref().map(Vec::len), [540, 180, 60, 20]);
}

#[test]
fn busy_tenants_come_to_equal_shares_whoever_was_first() {
    let budget = Budget::new(140);
    let mut hoards = [1, 2, 3].map(|tenant| hoard(&budget, tenant));
    let mut queues = [1, 2, 3].map(|tenant| Vec::from_iter((0..200).map(|_| waiting(&budget, tenant, 1))));
    hoards.iter_mut().for_each(Vec::clear);
    let served = queues.each_mut().map(|queue| Vec::from_iter(queue.iter_mut().filter_map(|it| it.now_or_never())));
    assert_eq!(served.each_ref().map(Vec::len), [60, 60, 60]);
}

#[test]
fn large_request_is_not_starved_by_other_tenants_small_ones() {
    let budget = Budget::new(140);
    let mut hoards = [1, 2].map(|tenant| hoard(&budget, tenant));
    let _more = [1, 2].map(|tenant| Vec::from_iter((0..200).map(|_| waiting(&budget, tenant, 1))));
    let large = waiting(&budget, 3, 100);
    hoards.iter_mut().for_each(|hoard| hoard.truncate(30));
    assert!(large.now_or_never().is_some());
}

#[test]
fn work_that_has_begun_is_served_before_work_that_has_not() {
    let budget = Budget::new(10);
    let (other, mut begun) = (held(&budget, 1, 6), held(&budget, 1, 4));
    let mut new = waiting(&budget, 1, 4);
    let mut resizing = begun.resize(8).boxed_local();
    assert!((&mut resizing).now_or_never().is_none());
    drop(other);
    assert!(resizing.now_or_never().is_some() && (&mut new).now_or_never().is_none());
}

#[test]
fn portions_shrink_as_a_tenant_opens_more_and_never_add_up_to_more_than_the_budget() {
    let budget = Budget::new(64 * MIB);
    let mut open = Vec::from_iter((0..100).map(|_| budget.open(None)));
    let portion = |reservation: &mut Reservation| reservation.reserve_portion(1000, 8 * MIB).now_or_never().unwrap();
    assert_eq!(portion(&mut budget.open(Some(1))), 8 * MIB);
    let portions = Vec::from_iter(open.iter_mut().map(portion));
    assert_eq!((portions[0], portions.iter().sum()), (MIB, budget.used_bytes()));
    assert!(portions[99] < MIB / 8 && budget.used_bytes() < 64 * MIB);
}

#[test]
fn bodies_that_pause_leave_room_for_the_largest() {
    for size in [BodySize::Exactly(16 * MIB), BodySize::AtMost(16 * MIB)] {
        let budget = Budget::new(64 * MIB);
        let mut paused = Vec::from_iter((0..50).map(|_| budget.open(None)));
        assert!(paused.iter_mut().all(|body| body.cover(70_000, size).now_or_never().unwrap() >= 70_000));
        assert_eq!(budget.open(None).cover(16 * MIB, size).now_or_never(), Some(16 * MIB));
    }
}

#[test]
fn body_of_a_known_size_is_covered_at_once_while_few_are_arriving() {
    let budget = Budget::new(4 * MIB);
    let mut bodies = [(); 4].map(|()| budget.open(None));
    let begin = |body: &mut Reservation| body.cover(1, BodySize::Exactly(MIB)).now_or_never().unwrap();
    assert_eq!([0, 1, 2].map(|index| begin(&mut bodies[index])), [MIB, MIB, FIRST_STEP_BYTES]);
    bodies[0].shrink_to(MIB);
    assert_eq!(begin(&mut bodies[3]), MIB);
}

#[test]
fn tenant_whose_share_has_shrunk_still_finishes_its_bodies() {
    let (budget, size) = (Budget::new(64 * MIB), BodySize::AtMost(5 * MIB));
    let mut bodies = Vec::from_iter((0..15).map(|_| budget.open(Some(1))));
    assert!(bodies.iter_mut().all(|body| body.cover(4 * MIB, size).now_or_never().is_some()));
    let _other = held(&budget, 2, 20 * MIB);
    assert!(bodies.into_iter().all(|mut body| body.cover(5 * MIB, size).now_or_never().is_some()));
}

#[test]
fn bodies_that_arrive_in_any_order_all_finish_under_the_ceiling() {
    for seed in 0..200 {
        let (mut random, budget) = (fastrand::Rng::with_seed(seed), Budget::new(4 * MIB));
        let body = |_| {
            let mut reservation = budget.open(Some(random.u64(0..=seed % 4)));
            let length = random.usize(1..2 * MIB);
            let size = if random.bool() { BodySize::Exactly(length) } else { BodySize::AtMost(2 * MIB) };
            let arrive = async move {
                let mut covered = 0;
                while covered < length {
                    covered = reservation.cover(covered + 1, size).await;
                    let mut paused = false;
                    let pause = |_: &mut std::task::Context| match std::mem::replace(&mut paused, true) {
                        true => std::task::Poll::Ready(()),
                        false => std::task::Poll::Pending,
                    };
                    std::future::poll_fn(pause).await;
                }
            };
            arrive.boxed_local()
        };
        let mut bodies = Vec::from_iter((0..30).map(body));
        while !bodies.is_empty() {
            let index = random.usize(..bodies.len());
            if (&mut bodies[index]).now_or_never().is_some() || random.u8(..100) == 0 {
                drop(bodies.swap_remove(index));
            }
            assert!(budget.used_bytes() <= 6 * MIB, "seed {seed}");
            assert!(bodies.is_empty() || budget.waiters() < bodies.len(), "seed {seed}: all wait");
        }
        assert_eq!((budget.used_bytes(), budget.waiters()), (0, 0));
    }
}

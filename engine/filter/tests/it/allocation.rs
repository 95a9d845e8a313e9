use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use serde_json::json;

use crate::{compile, event};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every request goes to the system allocator unchanged, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System.alloc` with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn common_filters_match_without_allocating() {
    let before_compiling = ALLOCATIONS.get();
    let filter = compile(&json!([
        {"exact": {"amount": "120"}},
        {"any": [{"sql": "absent = 1"}, {"prefix": {"type": "shop."}}]},
        {"sql": "type LIKE 'shop.%or_er%.pl%ed' AND amount * 2 > 100 AND source IN ('/a', '/shop')"},
        {"sql": "LOWER(LEFT(TRIM(type), 4)) = 'shop' AND SUBSTRING(id, 3) = 1"},
    ]));
    let (filter, event) = (filter.unwrap(), event(json!({"amount": 120})));
    let before = ALLOCATIONS.get();
    assert!(before > before_compiling);
    assert!(filter.matches(event.view()));
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn evaluation_error_allocates_nothing() {
    let (filter, event) = (compile(&json!([{"sql": "absent = 1"}, {"sql": "id > 1"}])).unwrap(), event(json!({})));
    let before = ALLOCATIONS.get();
    assert!(filter.evaluate(event.view()).is_err());
    assert_eq!(ALLOCATIONS.get(), before);
}

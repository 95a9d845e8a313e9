//! A page of a key index. What is taken must be encoded again as a page that means the same.

#![no_main]

use weirline_broker::Inspector;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut page = input.to_vec();
    page.resize(4096, 0);
    if let Some(again) = Inspector::recode_key_page(&page) {
        assert_eq!(Inspector::recode_key_page(&again).as_ref(), Some(&again));
    }
});

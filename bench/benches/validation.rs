//! Validating a batch in place, as the server does once for each publish.

mod support;

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use weirline_record::{Batch, Limits};

fn validate(criterion: &mut Criterion) {
    let (mut group, limits) = (criterion.benchmark_group("validate"), Limits::default());
    for shape in support::SHAPES {
        let bytes = support::batch(shape).into_bytes();
        group.throughput(Throughput::Bytes(bytes.len() as u64));
        group.bench_function(support::shape_name(shape), |bencher| {
            bencher.iter(|| Batch::validate(black_box(bytes.clone()), &limits).expect("a valid batch"));
        });
    }
    group.finish();
}

criterion_group!(benches, validate);
criterion_main!(benches);

use weirline_cursors::RangeMap;

#[test]
fn a_range_map_agrees_with_a_value_for_each_position() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut map, mut plain) = (RangeMap::default(), [None; 40]);
    for _ in 0..5_000 {
        let (range, value) = (random.u64(..40)..random.u64(..=40), random.bool().then(|| random.u8(..2)));
        match value {
            Some(value) => map.set(range.clone(), value),
            None => map.remove(range.clone()),
        }
        range.for_each(|position| plain[position as usize] = value);
        let asked = random.u64(..40)..random.u64(..=40);
        let found = map.within(asked.clone()).flat_map(|(part, &value)| part.map(move |position| (position, value)));
        assert!(found.eq(asked.clone().filter_map(|position| Some((position, plain[position as usize]?)))));
        let missing = map.missing(asked.clone()).into_iter().flatten();
        assert!(missing.eq(asked.filter(|&position| plain[position as usize].is_none())));
        assert_eq!(map.len(), plain.chunk_by(PartialEq::eq).filter(|run| run[0].is_some()).count());
    }
}

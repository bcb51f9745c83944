//! Whatever a file holds, it is refused untouched or every verb ends without a panic.

#[path = "../../../fuzz/fuzz_targets/table_file/case.rs"]
mod case;

#[test]
fn any_contents_are_refused_or_usable() {
    let (place, mut random) = (super::Place::new(), fastrand::Rng::with_seed(1));
    let mut opened = 0;
    for _ in 0..1_500 {
        let input: Vec<u8> = (0..random.usize(..60)).map(|_| random.u8(..)).collect();
        opened += usize::from(case::run(&place.path, &input));
    }
    assert!((300..1_200).contains(&opened), "{opened} were opened");
}

//! Files of formats 1 and 2, which every release must open with their usage whole.
//!
//! They are in `tests/samples`, and are never made again. Key `n` of 100 had used `n % 7 + 1` units of a
//! quota that was then raised from 10 to 20 and, in a window, stretched from one hour to two.

use super::*;

fn samples() -> impl Iterator<Item = (PathBuf, (Quota, bool))> {
    kinds(20, 2 * HOUR).map(|kind @ (quota, adjustable)| {
        let algorithm = if quota.is_monthly() { "month".into() } else { quota.algorithm().to_string() };
        let name = format!("{}{algorithm}.table", if adjustable { "adjustable-" } else { "" });
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1").join(name), kind)
    })
}

fn assert_usage(limiter: &Subject) {
    for key in 0..100 {
        assert_eq!(remaining(limiter, &key.to_string()), 20 - (key % 7 + 1), "key {key} in {limiter:?}");
    }
    assert_eq!((limiter.keys_in_debt(), limiter.max_keys()), (100, 100));
}

#[test]
fn every_sample_has_its_usage() {
    for (sample, kind) in samples() {
        let place = Place::new();
        fs::write(&place.path, fs::read(sample).unwrap()).unwrap();
        assert_usage(&builder_of(kind).clock(place.clock.clone()).open(&place.path).unwrap());
        let today = builder_of(kind).open(&place.path).unwrap();
        assert!(today.check("new").is_ok() && today.check_n("new", 20).is_err());
    }
}

#[test]
fn a_new_file_is_laid_out_as_the_samples_are() {
    for (((sample, kind), first), unstretched) in samples().zip(kinds(10, HOUR)).zip(kinds(20, HOUR)) {
        let place = Place::new();
        let limiter = builder_of(first).clock(place.clock.clone()).open(&place.path).unwrap();
        (0..100).for_each(|key| assert!(limiter.check_n(&key.to_string(), key % 7 + 1).is_ok()));
        // Adjustable windows cannot be stretched, so their quota and settings differ from the sample's.
        let is_stretched = !keeps_period(kind) || kind.0.is_monthly();
        limiter.set_quota(if is_stretched { kind.0 } else { unstretched.0 }).unwrap();
        assert_usage(&limiter);
        let [new, old] = [&place.path, &sample].map(|path| fs::read(path).unwrap());
        assert_eq!(new.len(), old.len());
        // All but the id, the secret, the checksum, the time and the slots.
        for range in [0..40, 48..72, 136..248, 288..if is_stretched { SLOTS as usize } else { 328 }] {
            assert_eq!(new[range.clone()], old[range], "{sample:?}");
        }
    }
}

/// The samples of format 2 have the same usage. Keys 0 to 39 were in a table for 40 when it was raised to 100.
#[test]
fn every_grown_sample_has_its_usage_and_a_new_file_is_laid_out_alike() {
    for (name, quota) in [("token-bucket", Quota::new(20, 2 * HOUR)), ("month", Quota::per_month(20))] {
        let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/samples/format-2/{name}.table"));
        let (new, old) = (Place::new(), Place::new());
        let limiter = builder(quota).max_keys(40).clock(new.clock.clone()).open(&new.path).unwrap();
        for key in 0..100 {
            limiter.set_max_keys(if key < 40 { 40 } else { 100 }).unwrap();
            limiter.check_n(&key.to_string(), key % 7 + 1).unwrap();
        }
        let [new_bytes, old_bytes] = [&new.path, &sample].map(|path| fs::read(path).unwrap());
        assert_eq!((new_bytes.len(), &new_bytes[..40]), (old_bytes.len(), &old_bytes[..40]));
        fs::write(&old.path, old_bytes).unwrap();
        assert_usage(&old.try_open(quota).unwrap());
    }
}

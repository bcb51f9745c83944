//! A permit is enough to settle with, and settles once.

use super::*;

const PLACES: &str = "name = 'places', by = ['user'], concurrent = 2, paths = ['/export']";
const TOKENS: &str = "name = 'tokens', by = ['user'], limit = '10000/month', unit = 'tokens'";

fn export(costs: &'static [(&str, u64)]) -> Request<'static> {
    user("al").path("/export").costs(costs)
}

impl<S: Subject> Rig<S> {
    /// Settles with the permit alone.
    async fn used(&self, permit: &Permit, tokens: u64) {
        self.settle(&Request::new(), Settlement::new().permit(permit).used(&[("tokens", tokens)])).await;
    }
}

pub async fn a_permit_settles_once<S: Subject>() {
    for local in ["", ", local = true"] {
        let rig = Rig::<S>::new(&[&format!("{PLACES}{local}"), &format!("{TOKENS}{local}")]).await;
        let request = export(&[("tokens", 100)]);
        let (dear, cheap) = (rig.admit(&request).await, rig.admit(&request).await);
        let mut admitted = 0;
        for _ in 0..20 {
            rig.used(&dear, 1_000).await;
            admitted += rig.admitted(&export(&[]), 1).await;
        }
        assert_eq!((admitted, rig.remaining(&export(&[])).await), (1, vec![0, 8_900]));
        rig.clock.advance(HOUR - Duration::from_secs(1));
        for permit in [&cheap, &cheap, &dear] {
            rig.used(permit, 10).await;
        }
        assert_eq!(rig.remaining(&user("al")).await, [8_990]);
        assert!(rig.policy.local().stats().rules.iter().all(|rule| rule.counts.unrecorded == 0));
    }
}

pub async fn a_permit_is_guarded_while_its_place_can_be_held_and_no_longer<S: Subject>() {
    let rig = Rig::<S>::new(&[&format!("{PLACES}, hold = '12h'"), TOKENS]).await;
    let (first, _second) = (rig.admit(&export(&[])).await, rig.admit(&export(&[])).await);
    rig.clock.advance(23 * HOUR);
    rig.used(&first, 7).await;
    rig.used(&first, 7).await;
    assert_eq!(rig.remaining(&export(&[])).await, [1, 10_000 - 2 * 7]);
}

pub async fn a_permit_from_before_a_reset_gives_nothing_back<S: Subject>() {
    let rig = Rig::<S>::new(&[TOKENS]).await;
    let reset = user("al").rules(&["tokens"]);
    for _ in 0..2 {
        rig.policy.reset(&reset).await.unwrap();
        let (unused, dear) = (rig.admit(&export(&[("tokens", 5_000)])).await, rig.admit(&export(&[])).await);
        rig.policy.reset(&reset).await.unwrap();
        let later = rig.admit(&export(&[("tokens", 9_000)])).await;
        rig.used(&unused, 0).await;
        assert_eq!(rig.remaining(&user("al")).await, [1_000]);
        rig.used(&dear, 30).await;
        rig.used(&dear, 30).await;
        rig.used(&later, 8_000).await;
        assert_eq!(rig.remaining(&user("al")).await, [1_970]);
    }
}

pub async fn a_correction_is_no_repeat_and_minds_a_reset<S: Subject>() {
    let rig = Rig::<S>::new(&[TOKENS]).await;
    let permit = rig.admit(&export(&[("tokens", 100)])).await;
    rig.used(&permit, 200).await;
    let correct = async |before, after| {
        let (before, after) = ([("tokens", before)], [("tokens", after)]);
        rig.settle(&Request::new().costs(&before), Settlement::new().permit(&permit).used(&after).usage_only()).await;
        rig.remaining(&user("al")).await[0]
    };
    assert_eq!((correct(200, 500).await, correct(500, 450).await), (9_500, 9_550));
    rig.policy.reset(&user("al").rules(&["tokens"])).await.unwrap();
    rig.admit(&export(&[("tokens", 1_000)])).await;
    assert_eq!(correct(450, 0).await, 9_000);
}

pub async fn a_permit_brings_its_plan_and_its_limit<S: Subject>() {
    let rig = Rig::<S>::new(&[
        &format!("{TOKENS}, plans.pro = '50000/month'"),
        "name = 'own', by = ['user'], limit = '100/day', unit = 'tokens', adjustable = true",
    ])
    .await;
    let limits = [("own", "1000/day burst 2000".parse().unwrap())];
    let request = user("al").plan("pro").limits(&limits);
    rig.used(&rig.admit(&request).await, 500).await;
    assert_eq!(rig.remaining(&request).await, [49_500, 1_500]);
}

pub async fn what_a_reload_has_removed_is_skipped<S: Subject>() {
    let rig = Rig::<S>::new(&[PLACES, TOKENS]).await;
    let request = export(&[("tokens", 5)]).rules(&["places", "tokens"]);
    let (first, second) = (rig.admit(&request).await, rig.admit(&request).await);
    rig.reload(&[PLACES]);
    let misspelt = Settlement::new().permit(&first).used(&[("tokns", 9)]);
    assert_error(rig.policy.settle(&request, &misspelt).await, ErrorKind::UnknownUnit, "tokns");
    rig.settle(&request, Settlement::new().permit(&first).used(&[("tokens", 9)])).await;
    rig.used(&second, 9).await;
    assert_eq!(rig.remaining(&export(&[])).await, [2]);

    // The rule stays, with another unit.
    let rig = Rig::<S>::new(&[TOKENS]).await;
    let permit = rig.admit(&export(&[("tokens", 5)])).await;
    rig.reload(&[&TOKENS.replace("unit = 'tokens'", "unit = 'bytes'")]);
    let before = rig.remaining(&export(&[])).await;
    rig.settle(&export(&[]), Settlement::new().permit(&permit).used(&[("bytes", 9)])).await;
    assert_eq!(rig.remaining(&export(&[])).await, before);
}

pub async fn a_permit_settles_once_after_its_rule_has_changed_shape<S: Subject>() {
    let daily = "name = 'tokens', by = ['user'], limit = '10000/day', unit = 'tokens'";
    for change in ["adjustable = true", "algorithm = 'fixed-window'"] {
        let rig = Rig::<S>::new(&[daily]).await;
        let permit = rig.admit(&export(&[])).await;
        rig.reload(&[&format!("{daily}, {change}")]);
        rig.used(&permit, 700).await;
        rig.used(&permit, 700).await;
        assert_eq!(rig.remaining(&user("al")).await, [9_300], "{change}");
    }
}

/// Release 0.1.1 wrote only the first row of each rule's part.
pub async fn a_permit_of_the_last_release_settles_beside_its_request<S: Subject>() {
    let rig = Rig::<S>::new(&[PLACES, TOKENS]).await;
    let request = export(&[]).rules(&["places"]);
    let (text, _second) = (rig.admit(&request).await.to_string(), rig.admit(&request).await);
    let row = &text["w1".len() + 80..][..80];
    let bytes = (0..40).map(|at| u64::from_str_radix(&row[2 * at..][..2], 16).unwrap());
    let checksum = bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ byte).wrapping_mul(0x0100_0000_01b3));
    let old: Permit = format!("w1{row}{checksum:016x}").parse().unwrap();
    assert!(old.needs_request());
    rig.reload(&[PLACES]);
    rig.settle(&export(&[("tokens", 1)]), Settlement::new().permit(&old).used(&[("tokens", 2)])).await;
    assert_eq!(rig.remaining(&request).await, [1]);
}

pub async fn a_permit_settles_once_across_a_rollback<S: Subject>() {
    for tokens in [TOKENS, &format!("{TOKENS}, local = true")] {
        let rig = Rig::<S>::new(&[tokens]).await;
        let permit = rig.admit(&export(&[("tokens", 5)])).await;
        rig.used(&permit, 100).await;
        for rules in ["name = 'other', by = [], limit = '1/s'", tokens] {
            rig.reload(&[rules]);
        }
        rig.used(&permit, 100).await;
        assert_eq!(rig.remaining(&user("al")).await, [9_900]);
    }
}

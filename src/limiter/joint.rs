//! Charging several limiters all or nothing.
//!
//! Every claim is first decided without charging, so an ordinary refusal writes nothing. Only if
//! all fit, or all but one that then goes first, are they charged, one after the other. If another
//! thread gets in between and one of them no longer fits, the earlier ones are undone.

use std::{borrow::BorrowMut, cmp::Reverse, fmt, sync::Arc, time::Duration};

use super::claim::{Claim, Links};
use crate::{
    Allowed, Denied, Reason, Reservation,
    algorithm::Receipt,
    clock::nanos,
    math::{MIX, mul_high},
    operation::{Verb, When},
};

/// One of several claims did not fit, so none was charged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    index: usize,
    denied: Denied,
}

/// Admits and charges every claim, or none.
///
/// The answer is that of the claim with the least remaining, with the longest delay of any. A
/// refusal names the claim that must wait longest. Nothing is allocated, and the time grows in
/// proportion to the claims. Claims that repeat a limiter and key are added up, under the first one's quota.
///
/// ```
/// use weirgate::{Limiter, Quota, check_all};
///
/// let requests = Limiter::new(Quota::per_minute(60));
/// let bytes = Limiter::new(Quota::per_minute(1_000));
/// assert!(check_all(&mut [requests.claim("alice", 1), bytes.claim("alice", 800)]).is_ok());
///
/// let refusal = check_all(&mut [requests.claim("alice", 1), bytes.claim("alice", 800)]).unwrap_err();
/// assert_eq!(refusal.index(), 1);
/// assert_eq!(requests.peek("alice", 0)?.remaining(), 59);
/// # Ok::<(), weirgate::Denied>(())
/// ```
///
/// The [guarantees](crate::guide::guarantees#all-or-nothing) say what a concurrent caller can see.
pub fn check_all(claims: &mut [Claim<'_>]) -> Result<Allowed, Refusal> {
    claims.iter_mut().for_each(|claim| claim.locate()());
    merge_repeats(claims);
    if let Err(index) = read_clocks_and_charge(claims) {
        let denied = claims[index].answer.and_then(Result::err).expect("the claim that is refused has its denial");
        return Err(Refusal { index, denied });
    }
    let answers = claims.iter().filter_map(Claim::allowed).copied();
    let delay = answers.clone().map(|allowed| allowed.standing.delay()).max().unwrap_or(0);
    let unlimited = crate::algorithm::Figures { remaining: u64::MAX, capacity: u64::MAX, ..Default::default() };
    Ok(answers.min_by_key(Allowed::remaining).unwrap_or(Allowed::from_figures(unlimited)).with_delay(delay))
}

/// As [`check_all`], for claims that share a clock, or are all on files, and differ in limiter or key. The answers stay in the claims.
#[cfg(feature = "policy")]
#[inline(always)]
pub(crate) fn check_distinct<'a>(claims: &mut [impl BorrowMut<Claim<'a>>]) -> bool {
    let Some(clock) = claims.first().map(|claim| &claim.borrow().engine.timeline.clock) else { return true };
    if clock.is_of_file() {
        return read_clocks_and_charge(claims).is_ok();
    }
    let reading = clock.read();
    charge(claims, move |_| reading).is_ok()
}

/// As [`check_distinct`], where the limit of each [share](Claim::is_share) follows from the claim before it.
/// `ration` is given both, and sets it.
#[inline(always)]
pub(crate) fn check_rationed<'a, T: BorrowMut<Claim<'a>>>(claims: &mut [T], ration: impl Fn(&T, &mut T)) -> bool {
    let Some(clock) = claims.first().map(|claim| &claim.borrow().engine.timeline.clock) else { return true };
    let reading = (!clock.is_of_file()).then(|| clock.read());
    let (mut unready, mut early, mut before) = (0, 0, None);
    for (index, item) in claims.iter_mut().enumerate() {
        let shared = before.filter(|_| T::borrow(item).is_share);
        if let Some(shared) = shared {
            ration(shared, item);
        }
        let claim: &mut Claim<'a> = T::borrow_mut(item);
        let now = reading.unwrap_or_else(|| claim.engine.keep_up_and_read_in_order());
        if !if shared.is_some() { claim.prepare_share(now) } else { claim.prepare(now) } {
            (unready, early) = (unready + 1, index);
        }
        before = Some(&*item);
    }
    if unready > 0 {
        return resolve(claims, unready, early).is_ok();
    }
    claims.iter().position(|claim| !claim.borrow().commit()).is_none_or(|lost| commit(claims, lost, None).is_ok())
}

#[inline(never)]
fn read_clocks_and_charge<'a>(claims: &mut [impl BorrowMut<Claim<'a>>]) -> Result<(), usize> {
    read_clocks(claims);
    charge(claims, |claim| claim.now)
}

#[inline(always)]
fn each<'c, 'a: 'c>(claims: &'c mut [impl BorrowMut<Claim<'a>>]) -> impl Iterator<Item = &'c mut Claim<'a>> {
    claims.iter_mut().map(BorrowMut::borrow_mut)
}

/// Charges all or none of `claims`, which are distinct. A refusal is the place of the claim that must wait longest.
#[inline(always)]
fn charge<'a>(claims: &mut [impl BorrowMut<Claim<'a>>], time: impl Fn(&Claim<'_>) -> u64) -> Result<(), usize> {
    // Usually every claim is ready and every CAS succeeds. Counting the rest, and not each step, spares registers.
    let (count, mut rest) = (claims.len(), claims.iter_mut());
    while let Some(claim) = rest.next() {
        let claim: &mut Claim<'a> = claim.borrow_mut();
        if !claim.prepare(time(claim)) {
            let first = count - rest.len() - 1;
            return charge_in_doubt(claims, first, time);
        }
    }
    let mut rest = claims.iter();
    match rest.all(|claim| claim.borrow().commit()) {
        true => Ok(()),
        false => {
            let lost = count - rest.len() - 1;
            commit(claims, lost, None)
        }
    }
}

/// The rest of [`charge`], after the claim at `first` has proved not to be ready.
#[inline(never)]
fn charge_in_doubt<'a>(
    claims: &mut [impl BorrowMut<Claim<'a>>],
    first: usize,
    time: impl Fn(&Claim<'_>) -> u64,
) -> Result<(), usize> {
    let (mut unready, mut early) = (1, first);
    for (index, claim) in each(claims).enumerate().skip(first + 1) {
        if !claim.prepare(time(claim)) {
            (unready, early) = (unready + 1, index);
        }
    }
    resolve(claims, unready, early)
}

/// Charges claims of which this many are `unready`, the last at `early`.
#[inline(always)]
fn resolve<'a>(claims: &mut [impl BorrowMut<Claim<'a>>], unready: usize, early: usize) -> Result<(), usize> {
    if unready > 1
        && let Some(refusal) = longest_refusal(claims)
    {
        return Err(refusal);
    }
    // A claim that is the only one in doubt needs no look before it is charged, if it goes first.
    claims[early].borrow_mut().take().map_err(|_| early)?;
    commit(claims, 0, Some(early))
}

/// Charges the claims from `start` on, but for the `early` one, which has been. If one no longer fits, none stays.
#[inline(never)]
fn commit<'a>(claims: &mut [impl BorrowMut<Claim<'a>>], start: usize, early: Option<usize>) -> Result<(), usize> {
    for index in start..claims.len() {
        let claim: &mut Claim<'a> = claims[index].borrow_mut();
        if claim.is_share {
            claim.limit.room = u64::MAX;
        }
        if Some(index) != early && !claim.commit() && claim.take().is_err() {
            undo(&claims[..index]);
            undo(early.filter(|&early| early > index).map_or(&[], |early| &claims[early..=early]));
            return Err(index);
        }
    }
    Ok(())
}

/// Decides the claims that have no slot, and charges nothing. Of equal waits, the first is the refusal.
#[inline(never)]
fn longest_refusal<'a>(claims: &mut [impl BorrowMut<Claim<'a>>]) -> Option<usize> {
    for claim in each(claims).filter(|claim| claim.slot.is_none() && !claim.is_condition) {
        claim.answer = Some(claim.engine.peek(claim.hash, claim.cost, When::Since(claim.now), claim.limit));
    }
    let wait = |claim: &Claim<'_>| Some(claim.answer?.err()?.retry_nanos().unwrap_or(u64::MAX));
    let waits = each(claims).enumerate().filter_map(|(index, claim)| Some((Reverse(wait(claim)?), index)));
    waits.min().map(|(_, index)| index)
}

/// Reserves every claim for the earliest time at which all of them fit, or none.
///
/// Each is charged for that same time, so no limiter sees a burst when the slowest lets go. A
/// [place](crate::Quota::concurrent) cannot be waited for: it is taken now, or the call fails.
///
/// # Errors
/// If that time is more than `max_wait` away, or a cost can never fit. Nothing is charged then.
pub fn reserve_all(claims: &mut [Claim<'_>], max_wait: Duration) -> Result<Reservation, Refusal> {
    merge_repeats(claims);
    let patience = nanos(max_wait);
    'attempt: loop {
        read_clocks(claims);
        claims.iter_mut().for_each(|claim| claim.now = claim.engine.timeline.at(claim.now));
        let turns = claims.iter_mut().map(|claim| claim.turn(When::At(claim.now)).0).enumerate();
        let (slowest, lead) = turns.fold((0, 0), |slowest, turn| if turn.1 > slowest.1 { turn } else { slowest });
        // A place is freed when its holder gives it back, at a time that nobody can reserve.
        let is_too_long = |claim: &Claim<'_>, wait| wait > if claim.engine.counts_places() { 0 } else { patience };
        if let Some(index) = claims
            .iter()
            .position(|claim| claim.engine.counts_places() && claim.allowed().is_none())
            .or((lead > patience).then_some(slowest))
        {
            // This thread may have been paused since it read the clocks.
            match claims[index].turn(When::Now) {
                (wait, Some(denied)) if is_too_long(&claims[index], wait) => return Err(Refusal { index, denied }),
                _ => continue,
            }
        }
        for index in 0..claims.len() {
            let claim = &mut claims[index];
            let cost = if claim.is_condition { 0 } else { claim.cost };
            let verb = Verb::Reserve { cost, lead: if claim.engine.counts_places() { 0 } else { lead } };
            let (answer, receipt) = claim.engine.apply(claim.hash, verb, When::At(claim.now), claim.limit);
            (claim.answer, claim.receipt) = (Some(answer), receipt);
            if claim.is_condition {
                // It is charged nothing, but is waited for like the others.
                claim.receipt = Receipt { time: claim.now.saturating_add(lead), reserved: lead > 0, ..receipt };
            }
            let Err(denied) = answer else { continue };
            // A denial usually means that another thread took the turn. Trying again helps only if the
            // next turn comes before the limiter's time ends.
            let next_lead = lead.saturating_add(denied.retry_nanos().unwrap_or(0));
            let is_final = denied.reason() == Reason::TableFull || !claim.engine.lasts(claim.now, next_lead);
            undo(&claims[..index]);
            if is_final {
                return Err(Refusal { index, denied });
            }
            continue 'attempt;
        }
        let holds = claims.iter().map(|claim| claim.hold(claim.receipt));
        return Ok(Reservation::new(holds.collect(), lead));
    }
}

/// Leaves a reading of its clock in each claim. It reads each clock once, however many of the limiters share it.
fn read_clocks<'a>(claims: &mut [impl BorrowMut<Claim<'a>>]) {
    let Some(first) = claims.first().map(|claim| claim.borrow().engine) else { return };
    let reading = first.keep_up_and_read();
    for claim in each(claims) {
        let agrees = claim.engine.timeline.clock.agrees_with(&first.timeline.clock);
        claim.now = if agrees { reading } else { claim.engine.keep_up_and_read_in_order() };
    }
}

/// Moves the cost of each claim that repeats an earlier one's limiter and key into that one.
///
/// The claims themselves hold a chained hash table, so this takes linear time and no memory.
fn merge_repeats(claims: &mut [Claim<'_>]) {
    claims.iter_mut().for_each(|claim| (claim.cost, claim.links) = (claim.asked, Links::default()));
    let identity = |claim: &Claim<'_>| (Arc::as_ptr(claim.engine).addr() as u64, claim.hash);
    for (index, position) in (0..claims.len()).zip(1..=u32::MAX) {
        if claims[index].is_condition {
            continue;
        }
        let (engine, hash) = identity(&claims[index]);
        let chain =
            mul_high(hash.wrapping_add(engine.wrapping_mul(MIX)).wrapping_mul(MIX), claims.len() as u64) as usize;
        let at = |position: u32| (position as usize).checked_sub(1);
        let mut earlier = std::iter::successors(at(claims[chain].links.head), |other| at(claims[*other].links.next));
        match earlier.find(|other| identity(&claims[*other]) == (engine, hash)) {
            Some(first) => {
                claims[first].cost = std::mem::take(&mut claims[index].cost).saturating_add(claims[first].cost)
            }
            None => claims[index].links.next = std::mem::replace(&mut claims[chain].links.head, position),
        }
    }
}

/// Gives back what the last [`check_distinct`] or attempt to reserve charged for `claims`.
pub(crate) fn undo<'a>(claims: &[impl BorrowMut<Claim<'a>>]) {
    for claim in claims.iter().rev().map(|claim| claim.borrow()).filter(|claim| claim.receipt.cost > 0) {
        let _ = claim.engine.apply(claim.hash, Verb::Undo(claim.receipt), When::Now, claim.limit);
    }
}

impl Refusal {
    /// The position of the claim that did not fit.
    pub fn index(&self) -> usize {
        self.index
    }

    /// That claim's answer.
    pub fn denied(&self) -> Denied {
        self.denied
    }
}

impl From<Refusal> for Denied {
    fn from(refusal: Refusal) -> Self {
        refusal.denied
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "claim {}: {}", self.index, self.denied)
    }
}

impl std::error::Error for Refusal {}

//! The verdict on answers that a shared store has given.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::decide::admit;
use super::select::{INLINE, Match};
use crate::operation::Answer;
use crate::policy::verdict::Verdict;

/// The verdict on answers that were got elsewhere, counted but for a denial.
///
/// If an enforced rule denies, the other answers may be left out.
pub(crate) fn settle<'a>(answers: impl Iterator<Item = (Match<'a>, Answer)> + Clone) -> Verdict {
    let enforced = answers.clone().filter(|(matched, _)| !matched.rule.shadow);
    let denials = enforced.clone().filter_map(|(matched, answer)| Some((matched, answer.err()?)));
    if let Some((refuser, denied)) = denials.min_by_key(|(_, denied)| Reverse(denied.retry_nanos().unwrap_or(u64::MAX)))
    {
        return refuser.decides(Err(denied), false);
    }
    let (matches, allowed): (SmallVec<[_; INLINE]>, SmallVec<[_; INLINE]>) = enforced.unzip();
    let shadows = answers.filter(|(matched, _)| matched.rule.shadow).map(|(m, answer)| (m, answer.is_ok()));
    admit(&matches, |place| allowed[place].as_ref().ok(), shadows)
}

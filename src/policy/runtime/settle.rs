//! Lists the entries of a settlement.
//!
//! A permit names each key that its check charged, so the request is read only where there is no permit,
//! where it is of release 0.1.1, or where it names a key in another process's memory.

use std::borrow::Cow;

use super::entries::Entries;
use super::entry::{Charged, Entry, Op, Role, RuleKey};
use super::fair::Sharer;
use super::rules::Rules;
use crate::Receipt;
use crate::policy::error::{Error, ErrorKind};
use crate::policy::permit::{Head, Issuer, SHARED_STORE, Settlement, Stub, Ticket};
use crate::policy::request::{Request, named};

impl<'a, const N: usize> Entries<'a, N> {
    pub(crate) fn settle(&mut self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error> {
        let rules = self.rules;
        rules.validate_settlement(request, settlement)?;
        let stubs = || settlement.permit.into_iter().flat_map(|permit| permit.stubs());
        let head = settlement.permit.and_then(|permit| permit.head());
        let named_by = |stub: &Stub| rules.key_of(head.as_ref()?, stub);

        let mut needs_request = head.is_none();
        for stub in stubs() {
            match named_by(&stub) {
                Some((key, ticket)) => self.add_settlement(key, Some(&stub), Some(ticket), request, settlement),
                None => needs_request = true,
            }
        }
        let mut unpermitted = None;
        if needs_request {
            rules.each_key(request, |key| {
                let stub = stubs().find(|stub| stub.fingerprint == key.fingerprint);
                // A rule that has another unit by now is another rule.
                let is_open = |stub: &Stub| {
                    stub.locator.as_ref().is_some_and(|locator| locator.rule == key.rule.id) && named_by(stub).is_none()
                };
                if !key.rule.settles || head.is_some() && !stub.as_ref().is_some_and(is_open) {
                    return;
                }
                if key.rule.is_concurrent() && settlement.permit.is_none() && !settlement.usage_only {
                    return unpermitted = unpermitted.or((!key.rule.shadow).then_some(key.rule.name));
                }
                self.add_settlement(key, stub.as_ref(), None, request, settlement);
            });
        }
        unpermitted.map_or(Ok(()), |rule| {
            let why = format!("the rule {rule:?} limits requests in flight, so it needs the check's permit");
            Err(ErrorKind::BadPermit.error(why))
        })
    }

    /// Adds the entries that settle one rule. `stub` is what the permit says of its charge.
    fn add_settlement(
        &mut self,
        key: RuleKey<'a>,
        stub: Option<&Stub>,
        ticket: Option<Ticket>,
        request: &Request<'_>,
        settlement: &Settlement<'_>,
    ) {
        let (rule, Settlement { status, usage_only, first_status, .. }) = (key.rule, *settlement);
        let in_unit = |amounts: &[(&str, u64)]| Some(named(amounts, rule.unit.as_deref()?)?.saturating_mul(rule.cost));
        let resets = |status: Option<u16>| status.is_some_and(|status| rule.reset_status.contains(&status));
        let counts = |status: Option<u16>| {
            status.is_none_or(|it| rule.count_status.is_empty() || rule.count_status.contains(&it))
        };
        // Under such a status the first settlement has left nothing to correct.
        if usage_only && (rule.unit.is_none() || resets(first_status) || !counts(first_status)) {
            return;
        }
        // A correction follows the settlement that has handed the ticket in.
        let ticket = ticket.map(|ticket| if usage_only { Ticket { until: 0, ..ticket } } else { ticket });
        if resets(status) {
            return self.add_reset(key, ticket);
        }

        let paid = match (stub, rule.cost_of(request)) {
            (Some(stub), _) => in_unit(request.costs).filter(|_| usage_only).unwrap_or(stub.cost),
            (None, (cost, charges)) => cost * u64::from(charges),
        };
        let due = if counts(status) && !rule.is_concurrent() { in_unit(settlement.used).unwrap_or(paid) } else { 0 };
        let refund = match stub {
            Some(stub) => key.refund_of(stub),
            None => settlement.permit.is_none().then_some(Op::Refund(None)),
        };
        let change = |refund| match refund {
            Some(refund) if due < paid => (refund, paid - due),
            _ => (Op::Charge, due.saturating_sub(paid)),
        };
        let (op, cost) = change(refund);
        let share = match change(stub.map_or(refund, |stub| key.refund_of_share(stub))) {
            (op, cost @ 1..) => key.share(op, cost),
            _ => None,
        };
        let failed = if usage_only { due.saturating_sub(paid) } else { due };
        let failures = key.plan.failures.as_ref().filter(|_| failed > 0).map(|_| key.clone());
        if cost > 0 || failures.is_some() || share.is_some() || ticket.is_some_and(|ticket| ticket.until > 0) {
            self.list.push(Entry { ticket, ..key.entry(Role::Count, op, cost) });
            self.list
                .extend(failures.map(|key| key.entry(Role::Failures, Op::Charge, failed)).into_iter().chain(share));
        }
    }
}

impl RuleKey<'_> {
    /// How to give back a part of the charge in `stub`. Nothing goes back if the rule has started fresh, or
    /// if the charge is in another server's table.
    fn refund_of(&self, stub: &Stub) -> Option<Op> {
        let digests = self.digests.unwrap_or_default();
        let is_related = |issuer: Issuer| issuer == digests.bucket(self.limit.quota.algorithm(), issuer.adjustable);
        let charged = match stub.table {
            table if table == self.plan.table.id => Charged::Local(Receipt::from_words(stub.receipt)),
            SHARED_STORE if self.rule.is_shared && stub.issuer().is_none_or(is_related) => {
                Charged::Shared(stub.receipt)
            }
            table if self.rule.relatives.iter().any(|relative| relative.id == table) => {
                Charged::Retired(table, Receipt::from_words(stub.receipt))
            }
            _ => return None,
        };
        Some(Op::Refund(Some(charged)))
    }

    /// The same for the count of a fair rule's client.
    fn refund_of_share(&self, stub: &Stub) -> Option<Op> {
        let (fair, share) = (self.rule.fair.as_ref()?, stub.locator.as_ref()?.share?);
        let charged = match share.table {
            table if table == fair.table.id => Charged::Local(Receipt::from_words(share.receipt)),
            SHARED_STORE if self.rule.is_shared => Charged::Shared(share.receipt),
            _ => return None,
        };
        Some(Op::Refund(Some(charged)))
    }

    /// The bucket that holds the key in the shared store.
    pub(crate) fn issuer(&self) -> Issuer {
        self.digests.unwrap_or_default().bucket(self.limit.quota.algorithm(), self.rule.adjustable)
    }
}

impl Rules {
    /// The key that `stub` names and its ticket, unless its rule is gone or the name means nothing here.
    fn key_of(&self, head: &Head, stub: &Stub) -> Option<(RuleKey<'_>, Ticket)> {
        let locator = stub.locator.as_ref()?;
        let rule = self.rules.iter().find(|rule| rule.id == locator.rule && rule.settles)?;
        let (mut ticket, mut digests) = (Ticket { id: head.id, ..locator.ticket }, locator.digests);
        if rule.is_shared != digests.is_some() || !rule.is_shared && head.origin != self.origin() {
            return None;
        }
        if !rule.is_shared && self.record.as_ref().is_none_or(|record| record.id != head.record) {
            ticket = Ticket::default();
        }
        let plan = rule.plans.iter().find(|plan| plan.id() == locator.plan).unwrap_or_else(|| {
            digests.iter_mut().for_each(|digests| digests.of_plan = digests.of_no_plan);
            &rule.plans[0]
        });
        let own = locator.limit.and_then(|quota| self.limit(rule, &quota).ok());
        let limit = own.map_or(Cow::Borrowed(&plan.limit), Cow::Owned);
        let sharer = locator.share.map(|share| Sharer { hash: share.client, handicap: 0.0 });
        Some((
            RuleKey { rule, plan, limit, hash: locator.hash, fingerprint: stub.fingerprint, digests, sharer },
            ticket,
        ))
    }
}

//! The names of a key in a shared store, which are the same on every server and in every release.

use ring::digest::{Context, SHA256};
use smallvec::SmallVec;

use super::entry::{RuleKey, write_key, write_plan};
use crate::policy::matching::Key;
use crate::policy::permit::Digests;

impl RuleKey<'_> {
    /// A permit carries all the digests, since the rule may have another shape by the time it is settled.
    pub(super) fn name_in_shared_store(&mut self, key: &Key<'_>) {
        let (rule, mut bytes) = (self.rule, SmallVec::<[u8; 128]>::new());
        write_key(rule, key, |part| bytes.extend_from_slice(part));
        // `None` stands for a lockout, which holds whatever the plan.
        let digest = |is_needed: bool, plan: Option<Option<&str>>| {
            if !is_needed {
                return 0;
            }
            let mut context = Context::new(&SHA256);
            plan.into_iter().for_each(|plan| write_plan(plan, |part| context.update(part)));
            context.update(&bytes);
            u128::from_be_bytes(*context.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
        };
        let digests = self.digests.insert(Digests {
            of_plan: digest(rule.settles || !rule.adjustable, Some(Some(&self.plan.name))),
            of_no_plan: digest(rule.settles, Some(Some(""))),
            of_all_plans: digest(rule.settles || rule.adjustable, Some(None)),
            of_lockout: digest(rule.settles || rule.lockout.is_some(), None),
        });
        if rule.settles {
            // So that any server finds a permit's key in its own table for outages.
            self.hash = digests.of_lockout as u64;
        }
    }
}

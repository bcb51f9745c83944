//! The manual does not say whom a fair rule cuts, and so the model does not. But every store must cut the same.

use super::model::{Model, Store};

/// The decisions of one script on one store.
#[derive(Default)]
pub struct Trace {
    decisions: Vec<Decided>,
    pub has_shares: bool,
    /// Whether the store has counted for a fair rule otherwise than memory does, as it may.
    pub has_ended: bool,
}

struct Decided {
    time: u64,
    /// Whether the request was admitted, and whether a shadow rule would then have denied it.
    outcome: (bool, bool),
    /// Whether its denial, or the shadow rule's, was for its share.
    is_cut: bool,
    log_length: usize,
}

impl Trace {
    pub fn push(&mut self, model: &Model, outcome: (bool, bool), is_cut: bool, log_length: usize) {
        for (id, history) in &model.histories {
            let is_fair = model.policy.rule(id.owner.rule).is_some_and(|rule| !rule.fair_by.is_empty());
            // Under another limit a client's count can start fresh in a table, but not in Redis.
            let has_changed = history.limits.iter().any(|limit| *limit != history.limits[0]);
            let is_apart =
                history.has_moved || id.owner.server.is_some() || (model.store == Store::Redis && has_changed);
            self.has_shares |= is_fair;
            self.has_ended |= is_fair && is_apart;
        }
        self.decisions.extend((!self.has_ended).then_some(Decided { time: model.now, outcome, is_cut, log_length }));
    }

    /// The first decision that differs must not do so for a share. Gives the cuts before it, or its place in the log.
    pub fn cuts_like(&self, in_memory: &Self) -> Result<usize, usize> {
        let pairs = self.decisions.iter().zip(&in_memory.decisions).take_while(|(here, there)| here.time == there.time);
        let mut cuts = 0;
        for (here, there) in pairs {
            if here.outcome != there.outcome {
                let stricter = std::cmp::min_by_key(here, there, |it| (it.outcome.0, !it.outcome.1));
                return if stricter.is_cut { Err(here.log_length) } else { Ok(cuts) };
            }
            cuts += usize::from(here.is_cut);
        }
        Ok(cuts)
    }
}

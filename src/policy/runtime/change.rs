//! The report of a reload.

use std::fmt;

/// What [`Policy::reload`](crate::policy::Policy::reload) did. It displays as one line for a log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reload {
    /// Each rule's name and fate: the new policy's rules in order, then those removed.
    pub rules: Vec<(String, Change)>,
}

/// What a reload did to one rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// Every key keeps what it has used, under the new limit. The buckets of a new plan start full.
    Kept,
    /// As `Kept`, but a new log budget is not in force: a sliding log keeps the one that it was built with.
    KeptOldTable,
    /// As `Kept`, but a table does not have the size `max_keys`. It never shrinks, and may have lacked the room
    /// to grow. The log says which, or in a directory `Policy::state_warnings`.
    KeptOldSize,
    /// As `Kept`, for a rule in Redis whose new limit takes longer to refill. A scan in the background puts off
    /// the expiry of its keys. One that expires before the scan reaches it starts full.
    KeptUntilExpiry,
    /// The rule's buckets, or those of one of its plans, are full again, for the reason given. What they
    /// had used is kept until it has refilled, so going back finds it.
    Fresh(String),
    /// The rule is new.
    Added,
    /// The rule is back as an earlier version or another process had it, and goes on from that usage.
    Restored,
    /// The rule is gone, with its counters. What its keys have used is kept until it has refilled.
    Removed,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kept => f.write_str("keeps its state"),
            Self::KeptOldTable => f.write_str("keeps its state, and with it the old log budget until a restart"),
            Self::KeptUntilExpiry => f.write_str(
                "keeps its state; Redis forgets only a key that the old limit refills before a scan reaches it",
            ),
            Self::KeptOldSize => f.write_str("keeps its state, and with it the old max_keys"),
            Self::Fresh(why) => write!(f, "starts fresh: {why}"),
            Self::Added => f.write_str("is new"),
            Self::Restored => f.write_str("goes on from the usage that was kept for it"),
            Self::Removed => f.write_str("is removed; its usage is kept until it has refilled"),
        }
    }
}

impl fmt::Display for Reload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_kept = |(_, change): &&(_, Change)| *change == Change::Kept;
        match self.rules.iter().filter(is_kept).count() {
            1 => f.write_str("1 rule is kept with its state")?,
            kept => write!(f, "{kept} rules are kept with their state")?,
        }
        let mut others = self.rules.iter().filter(|rule| !is_kept(rule));
        others.try_for_each(|(name, change)| write!(f, "; rule \"{name}\" {change}"))
    }
}

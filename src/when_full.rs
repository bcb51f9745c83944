/// What happens to a new key when every slot that it could use belongs to a key in debt.
///
/// That needs more keys in debt at one time than `max_keys`, in a table that cannot grow. Unless one is chosen,
/// a calendar month has `Deny`, and every other limit `Evict`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WhenFull {
    /// Forget the least indebted of those keys. A flood of new keys then displaces its own small
    /// debts, and not an abuser's large one.
    #[default]
    Evict,
    /// Deny the new key with [`Reason::TableFull`](crate::Reason::TableFull). No debt is ever forgotten.
    Deny,
}

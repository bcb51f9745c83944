//! What a policy says: its description in code or TOML, and the checks on it. Nothing here holds state.

mod description;
mod file;
mod rule;
mod validate;

pub use self::description::Config;
pub use self::rule::Rule;
pub(super) use self::validate::{Size, ValidConfig, ValidRule, ensure_room};

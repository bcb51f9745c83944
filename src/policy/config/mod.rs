//! What a policy says: its description in code or TOML, and the checks on it. Nothing here holds state.

mod description;
mod file;
mod outage;
mod rule;
mod table;
mod validate;
mod warnings;

pub use self::description::Config;
pub use self::outage::OnOutage;
pub use self::rule::Rule;
pub(super) use self::table::{Contents, TableSettings, WantedTable};
pub(super) use self::validate::{Scope, ValidConfig, ValidLimit, ValidRule, ensure_room};

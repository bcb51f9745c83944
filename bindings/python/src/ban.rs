//! Bans, in the terms of the server's JSON.

use pyo3::prelude::*;
use weirgate::policy::{self, BanTarget};

use crate::error;

#[derive(FromPyObject)]
pub enum User {
    #[pyo3(annotation = "str")]
    Name(String),
    #[pyo3(annotation = "int")]
    Id(i128),
}

pub fn target(ip: Option<&Bound<'_, PyAny>>, user: Option<User>) -> PyResult<BanTarget> {
    match (ip, user) {
        (Some(ip), None) => Ok(BanTarget::ip(ip.str()?)),
        (None, Some(User::Name(name))) => Ok(BanTarget::User(name)),
        (None, Some(User::Id(id))) => Ok(BanTarget::User(id.to_string())),
        _ => Err(error::bad_request("give either `ip` or `user`")),
    }
}

/// A `dict` to Python.
#[derive(IntoPyObject)]
pub enum Ban {
    Ip { ip: String, ends_in: f64 },
    User { user: String, ends_in: f64 },
}

impl From<policy::Ban> for Ban {
    fn from(ban: policy::Ban) -> Self {
        let ends_in = ban.ends_in.as_secs_f64();
        match ban.target {
            BanTarget::Ip(ip) => Self::Ip { ip, ends_in },
            BanTarget::User(user) => Self::User { user, ends_in },
        }
    }
}

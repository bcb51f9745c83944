//! `/v1/ban`, `/v1/unban` and `/v1/bans`.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use weirgate::policy::{Ban, BanTarget, parse_duration};

use super::json::{parse, user_name};
use super::response::{self, Response};
use crate::serve::server::{Cause, Server, ServerRefusal};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object such as {"ip": "203.0.113.0/24", "for": "1h"}"#)]
struct Body {
    ip: Option<String>,
    user: Option<Value>,
    #[serde(rename = "for")]
    duration: Option<Value>,
}

impl Body {
    fn target(&self) -> Result<BanTarget, ServerRefusal> {
        match (&self.ip, &self.user) {
            (Some(ip), None) => Ok(BanTarget::ip(ip)),
            (None, Some(user)) => user_name(user).map(BanTarget::User),
            _ => Err(invalid("give either `ip` or `user`")),
        }
    }

    fn duration(&self) -> Result<Duration, ServerRefusal> {
        if let Some(Value::String(text)) = &self.duration {
            return parse_duration(text).map_err(invalid);
        }
        let seconds = self.duration.as_ref().and_then(|seconds| Duration::try_from_secs_f64(seconds.as_f64()?).ok());
        seconds.ok_or_else(|| invalid(r#"give the ban's length in `for`, such as "1h" or a number of seconds"#))
    }
}

fn invalid(detail: impl ToString) -> ServerRefusal {
    ServerRefusal::new(Cause::Invalid, detail)
}

pub async fn ban(server: &Server, body: &[u8]) -> Result<Response, ServerRefusal> {
    let body: Body = parse(body, "a ban")?;
    Ok(response::json(&described(server.limits.ban(&body.target()?, body.duration()?).await?)))
}

pub async fn unban(server: &Server, body: &[u8]) -> Result<Response, ServerRefusal> {
    let body: Body = parse(body, "a ban")?;
    if body.duration.is_some() {
        return Err(invalid("`for` belongs only in /v1/ban"));
    }
    Ok(response::json(&json!({"lifted": server.limits.unban(&body.target()?).await?})))
}

pub async fn list(server: &Server) -> Result<Response, ServerRefusal> {
    Ok(response::json(&json!({"bans": Value::from_iter(server.limits.bans().await?.into_iter().map(described))})))
}

fn described(ban: Ban) -> Value {
    let ends_in = ban.ends_in.as_millis() as f64 / 1e3;
    match ban.target {
        BanTarget::Ip(ip) => json!({"ip": ip, "ends_in": ends_in}),
        BanTarget::User(user) => json!({"user": user, "ends_in": ends_in}),
    }
}

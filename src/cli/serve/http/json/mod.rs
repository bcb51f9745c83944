//! The four verbs under `/v1`: a service describes a request in JSON, and acts on the answer itself.

mod answer;
mod body;

use weirgate::policy::{Permit, Request, Settlement};

use self::answer::{decided, done};
use self::body::Body;
pub(super) use self::body::{parse, user_name};
use super::response::Response;
use crate::serve::server::{Cause, Question, Server, ServerRefusal};

#[derive(Clone, Copy, PartialEq)]
pub enum JsonRoute {
    Check,
    Peek,
    Settle,
    Reset,
}

pub async fn answer(server: &Server, route: JsonRoute, body: &[u8]) -> Result<Response, ServerRefusal> {
    let body = parse::<Body>(body, "a check")?;
    if route != JsonRoute::Settle
        && let Some(field) = body.settlement_field()
    {
        return Err(ServerRefusal::new(Cause::Malformed, format!("`{field}` belongs only in /v1/settle")));
    }

    let snapshot = server.snapshot();
    let (ip, user) = (body.ip(snapshot.client())?, body.user()?);
    let (headers, costs, limits, rules) = (body.headers(), body.costs(), body.limits()?, body.rules());
    let [plan, method, path] = [&body.plan, &body.method, &body.path].map(|text| text.as_deref().unwrap_or_default());
    let request =
        Request::new().plan(plan).cost(body.cost.unwrap_or(1)).headers(&headers).costs(&costs).limits(&limits);
    let request = rules.as_deref().map_or(request, |rules| request.rules(rules));
    let question = Question { request, ip, user: user.as_bytes(), method: method.as_bytes(), path: path.as_bytes() };

    // A reset needs only its rules' keys, and names the one that is missing. A permit has its own.
    let permit = body.permit()?;
    if route != JsonRoute::Reset
        && permit.as_ref().is_none_or(Permit::needs_request)
        && ip.is_none()
        && snapshot.lacks_address(&request)
    {
        return Err(ServerRefusal::new(Cause::NoAddress, "the policy needs the client's address in `ip`"));
    }
    match route {
        JsonRoute::Check => server.check(&snapshot, &question).await.map(|decision| decided(&decision)),
        JsonRoute::Peek => server.peek(&question).await.map(|decision| decided(&decision)),
        JsonRoute::Reset => server.reset(&question, rules.as_deref().unwrap_or_default()).await.map(|()| done()),
        JsonRoute::Settle => {
            let used = body.used();
            let settlement = Settlement::new().used(&used);
            let settlement = body.status()?.map_or(settlement, |status| settlement.status(status));
            let settlement = permit.as_ref().map_or(settlement, |permit| settlement.permit(permit));
            server.settle(&question, &settlement).await.map(|()| done())
        }
    }
}

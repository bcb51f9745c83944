//! How the input was read, and where that may not be what its owner means.

use std::cmp::Reverse;

use serde_json::{Value, json};

use super::parse::{HEROKU, Origin};
use super::records::Traffic;
use crate::text::{counted, grouped, percent, printable};

/// One address with this percentage of all requests is probably a proxy.
const DOMINANT: usize = 90;

/// The most common first.
fn origins(traffic: &Traffic) -> Vec<(Origin, u64)> {
    let mut origins = traffic.survey.origins.clone();
    origins.sort_by_key(|(origin, requests)| (Reverse(*requests), origin.format, origin.client));
    origins
}

/// A line for each format and field that gave clients.
pub fn formats_text(traffic: &Traffic) -> String {
    let origins = origins(traffic);
    let line = |(origin, requests): &(Origin, u64)| {
        let client = match origin.client {
            "" => "no client field".into(),
            name => format!("client from {}", printable(name.as_bytes(), 44)),
        };
        let share = if origins.len() > 1 { format!(" ({})", counted(*requests, "request")) } else { String::new() };
        format!("Format: {}, {client}{share}\n", origin.format)
    };
    origins.iter().map(line).collect()
}

pub fn formats_json(traffic: &Traffic) -> Value {
    let object = |(origin, requests): (Origin, u64)| {
        let client = Some(origin.client).filter(|name| !name.is_empty());
        json!({"format": origin.format, "client_field": client, "requests": requests})
    };
    origins(traffic).into_iter().map(object).collect()
}

/// A paragraph for each doubt.
pub fn doubts(traffic: &Traffic) -> Vec<String> {
    let (survey, origins) = (&traffic.survey, origins(traffic));
    let of_all = |part: u64| format!("{} of {}", grouped(part), counted(traffic.records.len() as u64, "request"));
    let requests_of = |client| traffic.records.iter().filter(|record| record.client == client).count();
    let mut doubts = Vec::new();

    if let Some(nobody) = traffic.clients.nobody() {
        doubts.push(format!(
            "{} had no client field, such as `key`, `ip` or `user`. They count as one client under a single limit, \
             and a policy's rules by address skip them. If another field holds the client, name it:\n  --field client=NAME",
            of_all(requests_of(nobody) as u64)
        ));
    }
    if let Some(unknown) = traffic.clients.unknown() {
        doubts.push(format!(
            "{} had no address, so no limit by address applies to them.",
            of_all(requests_of(unknown) as u64)
        ));
    }
    let (client, total) = (majority(traffic), traffic.records.len());
    let requests = requests_of(client);
    if total >= 3 && requests * 100 >= total * DOMINANT && traffic.clients.is_address(client) {
        let field = origins.iter().map(|(origin, _)| origin.alternative).find(|name| !name.is_empty());
        doubts.push(format!(
            "{} of the requests came from one address, {}. If that is a proxy or a load balancer and the log has \
             the address that it forwards, name that field:\n  --field client={}",
            percent(requests as u64, total as u64),
            traffic.clients.label(client),
            field.unwrap_or("NAME"),
        ));
    }
    if survey.forwarded > 0 {
        doubts.push(format!(
            "for {}, the client comes from a forwarded header, which a client can forge. Of a list, the first \
             address counts. Under a policy with trusted_proxies, the last one that is not trusted counts.",
            of_all(survey.forwarded)
        ));
    }
    if origins.iter().any(|(origin, _)| origin.format == HEROKU) && origins.len() > 1 {
        doubts.push(
            "Heroku's router lines stand beside another log. If that is the application's own, those requests \
             count twice: keep only the lines that have `fwd=`."
                .into(),
        );
    }
    if survey.after_address > 0 {
        doubts.push(format!(
            "{} had another address just before the client's, which was taken for a virtual host. \
             If it is the client, describe the line with --log-format.",
            of_all(survey.after_address)
        ));
    }
    if survey.before_name > 0 {
        doubts.push(format!(
            "{} had a word between the client's address and `- - [`, which was taken for a virtual host. \
             If it is the client, describe the line with --log-format.",
            of_all(survey.before_name)
        ));
    }
    if let (requests @ 1.., field) = survey.without_unit {
        let field = printable(field.as_bytes(), 44);
        doubts.push(format!(
            "{} had no duration of a known unit in `{field}`, so they count at their logged time. If that is \
             when the response ended, a stall looks like a burst. Give the unit as s, ms, us or ns:\n  \
             --field duration={field}:ms",
            of_all(requests)
        ));
    }
    if survey.without_zone > 0 {
        doubts.push(format!(
            "{} had a time with no zone, which was read as UTC. In another zone, the times in the report and the \
             edges of daily or monthly windows are off, and a change to or from summer time distorts an hour.",
            of_all(survey.without_zone)
        ));
    }
    doubts
}

/// The client with more than half of all requests, if there is one: the vote of Boyer and Moore.
fn majority(traffic: &Traffic) -> u32 {
    let vote = |(leader, lead): (u32, usize), client| match lead {
        0 => (client, 1),
        _ if client == leader => (leader, lead + 1),
        _ => (leader, lead - 1),
    };
    traffic.records.iter().map(|record| record.client).fold((0, 0), vote).0
}
